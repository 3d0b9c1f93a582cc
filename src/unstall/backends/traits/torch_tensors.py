"""Each tensor that the PyTorch back end keeps beside weights and KV cache, for its allocator and for the planner."""

from collections.abc import Hashable
from math import prod
from typing import Literal, NamedTuple

from unstall.core.sizes import divide_up, round_up
from unstall.ir.encodings import Blocks, FloatName
from unstall.ir.ops import Attend, AttendLatent, Experts, Linear, Matmul, Op, Recur, Route, SparseUp
from unstall.ir.program import Program
from unstall.ir.spec import Alibi, Rotary
from unstall.ir.step import Limits
from unstall.ir.stores import SlotStore

PAGE_SIZE = 16

SAMPLER_CHUNK = 1024  # of the vocabulary, for each of the sampler's programs
SAMPLER_WAYS, SAMPLER_LEVELS = 16, 8  # a threshold is searched for in this many pieces, this many times
LISTED_ROWS = 8  # a sparse op lists the active neurons of up to this many tokens. With more, few are needed by none
LEAST_GROUPED_ROWS = 16  # of a tile of one expert's tokens
FOLDED_ROWS = 16  # the most for which norms are folded into matmuls. Each program reads every row's sums of squares
SQUARES_RUN = 16  # the columns in each of those sums. No tile has fewer outputs
ROTATED_COLUMNS = 128  # mixed with each other before they are rounded to int8
DECODED_VALUES = 2**25  # of a matrix, decoded at a time for cuBLAS
_PARTIAL_VALUES = 2**23  # what the programs of one launch may leave for each other
_COUNTERS = 2**14


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: FloatName | Literal["int16", "int32"] = "float32"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * (4 if self.dtype in ("float32", "int32") else 2)


def working_tensors(program: Program, limits: Limits, operands: FloatName, context: int) -> dict[Hashable, Tensor]:
    """By name; a buffer's by its `memory`, and the table of a kind of position by that kind."""
    tensors: dict[Hashable, Tensor] = {}
    for buffer in program.widest_buffers:
        dtype = "float32" if buffer.dtype == "float32" else operands
        tensors[buffer.memory] = Tensor((limits.rows(buffer) * buffer.width,), dtype)
    for position in {op.attention.position for op in program.ops if isinstance(op, Attend | AttendLatent)}:
        if isinstance(position, Rotary):
            tensors[position] = Tensor((context, 2 * len(position.frequencies)))  # cosines, then sines
        elif isinstance(position, Alibi):
            tensors[position] = Tensor((len(position.slopes),))
    tokens, draws = limits.step_tokens, limits.step_draws
    # For each pool, a step's slots, its page tables, and room for its tiles and for padding.
    paging = tokens + draws * divide_up(context, PAGE_SIZE) + 8 * (tokens + draws)
    inputs = 2 * tokens + 16 * draws + len(limits.pools) * paging  # with its tokens, positions and settings
    if any(isinstance(store, SlotStore) for store in program.stores):
        inputs += 7 * tokens  # `SlotInputs`
    return tensors | {
        "inputs": Tensor((inputs,), "int32"),
        "offsets": Tensor(_scores_shape(program, limits)),  # each draw's bias and mask
        "scores": Tensor(_scores_shape(program, limits)),
        "drawn": Tensor((draws,), "int32"),
    }


def kernel_tensors(program: Program, limits: Limits, operands: FloatName) -> dict[str, Tensor]:
    """The scratch of the Triton kernels."""
    matmuls = [op for op in program.ops if isinstance(op, Matmul)]
    in_layers = [op for op in matmuls if op.out.rows == "tokens"]
    multiplying = [op for op in program.ops if isinstance(op, Matmul | Route | Experts)]
    operand_width = max((op.source.width for op in multiplying if needs_operand(op, operands)), default=0)
    result_widths = [op.out.width * len(op.matrices) for op in in_layers]
    result_widths += [op.out.width * op.chosen for op in program.ops if isinstance(op, Experts)]
    coded = [op.weight for op in in_layers if isinstance(op.weight.encoding, Blocks)]
    result_widths += [round_up(matrix.columns, ROTATED_COLUMNS) // (1 if matrix.permuted else 2) for matrix in coded]
    coded_values = max((matrix.rows * round_up(matrix.columns, ROTATED_COLUMNS) for matrix in coded), default=0)
    neurons = max((op.weight.rows for op in matmuls if op.weight.by_neuron), default=0)
    recurred_width = max((op.out.width for op in program.ops if isinstance(op, Recur)), default=0)
    draws, vocabulary = _scores_shape(program, limits)
    chunks = divide_up(vocabulary, SAMPLER_CHUNK)
    return {
        "partials": Tensor((_PARTIAL_VALUES,)),
        "counters": Tensor((_COUNTERS,), "int32"),
        "operand": Tensor((max(limits.step_tokens, limits.step_draws) * operand_width,), operands),
        # cuBLAS's before their epilogue, the experts' before their sum, and inputs rounded to int8.
        "results": Tensor((limits.step_tokens * max(result_widths, default=0),), operands),
        **_expert_tensors(program, limits.step_tokens, operands),
        "decoded": Tensor((min(DECODED_VALUES, coded_values),), operands),
        "squares": Tensor((FOLDED_ROWS * divide_up(operand_width, SQUARES_RUN),)),
        "permuted": Tensor((limits.step_tokens * max(map(_permuted_width, program.ops)),), operands),
        "listed": Tensor((1 + neurons,), "int32"),
        "gathered": Tensor((LISTED_ROWS, round_up(neurons, 16)), operands),
        "recurred": Tensor((limits.step_tokens * recurred_width,)),  # before the gated norm
        "counts": Tensor((draws, vocabulary), "int32"),
        "peaks": Tensor((draws, chunks)),
        "bests": Tensor((draws, chunks)),
        "candidates": Tensor((draws, chunks), "int32"),
        "sums": Tensor((draws, SAMPLER_LEVELS, chunks, SAMPLER_WAYS)),
        "bounds": Tensor((draws, SAMPLER_LEVELS + 1), "int32"),
    }


def _expert_tensors(program: Program, tokens: int, operands: FloatName) -> dict[str, Tensor]:
    """backends/torch/kernels/routing.py says what they hold."""
    mixtures = [op for op in program.ops if isinstance(op, Experts)]
    routed = max((op.weight.rows for op in program.ops if isinstance(op, Route)), default=0)
    neurons = max((op.chosen * op.up.expert_rows for op in mixtures), default=0)
    choices = tokens * max((op.chosen for op in mixtures), default=0)
    held = max((op.up.count for op in mixtures), default=0)
    return {
        "router_logits": Tensor((tokens * routed,)),
        "hidden": Tensor((tokens * neurons,), operands),
        "order": Tensor((choices,), "int32"),
        "runs": Tensor((held, 2), "int32"),
        "tiles": Tensor((1 + 3 * most_tiles(choices, held, LEAST_GROUPED_ROWS),), "int32"),
    }


def _permuted_width(op: Op) -> int:
    """For a token: its inputs in the order of a matrix and of its gate, and for each of its experts."""
    columns = max((matrix.columns for matrix in op.matrices if matrix.permuted), default=0)
    return 2 * round_up(columns, 8) * (op.chosen if isinstance(op, Experts) else 1)


def most_tiles(choices: int, experts: int, rows: int) -> int:
    """However the choices fall. Each expert's last tile may hold only one."""
    return min(choices, (choices + experts * (rows - 1)) // rows)


def needs_operand(op: Matmul | Route | Experts, operands: FloatName) -> bool:
    """Whether its source must first be normalised, or rounded to the type of the arithmetic."""
    has_norm = isinstance(op, Linear | SparseUp) and op.norm is not None
    return has_norm or (op.source.dtype == "float32" and operands != "float32")


def _scores_shape(program: Program, limits: Limits) -> tuple[int, int]:
    return limits.step_draws if program.samples else 0, program.spec.vocabulary

"""Everything that a program's ops read and write on one device. Allocated once, so that graphs can hold addresses."""

from collections import defaultdict

import torch

from unstall.backends.torch.config import PAGE_SIZE, TorchConfig
from unstall.backends.torch.matrices import DeviceWeights
from unstall.ir.program import Attend, Buffer, Vector
from unstall.ir.spec import Alibi, Rotary
from unstall.placement.footprint import buffer_widths, wide_buffers


class State:
    def __init__(self, config: TorchConfig, weights: DeviceWeights) -> None:
        self.config = config
        self.device = config.device
        self.matrices, self.vectors = weights
        self.buffers = self._allocate_buffers()

        attends = list({op.layer: op for op in config.program.ops if isinstance(op, Attend)}.values())
        # By layer: cosines then sines for each position, or a slope for each head.
        tables = {kind: self._position_table(kind) for kind in {op.attention.position for op in attends} if kind}
        self.position_tables = {op.layer: tables[op.attention.position] for op in attends if op.attention.position}

        # One page more than the scheduler has: the rows that pad a step to its bucket are stored there.
        slots = (config.limits.pages + 1) * PAGE_SIZE
        self.history = self.zeros(slots, dtype=torch.int32)  # the token in each slot
        self.cache: dict[int, torch.Tensor] = {}  # by layer: (keys and values, slots, KV heads, head size)
        self._stores: list[torch.Tensor] = []  # layers of one shape share a tensor, so a page is copied at once
        alike = defaultdict(list)
        for op in attends:
            alike[op.attention.kv_heads, op.attention.head_size].append(op.layer)
        for heads, layers in alike.items():
            self._stores.append(self.empty(len(layers), 2, slots, *heads, dtype=config.cache_dtype))
            self.cache.update(zip(layers, self._stores[-1], strict=True))

        draws, vocabulary = config.limits.step_draws, config.program.logits.width
        self.offsets = self.empty(draws * config.program.samples, vocabulary)  # each draw's bias and mask
        self.scores = self.empty(*self.offsets.shape)
        self.drawn = self.zeros(draws, dtype=torch.int32)

    @property
    def logits(self) -> torch.Tensor:
        return self.buffers[self.config.program.logits]

    @property
    def cache_bytes(self) -> int:
        return sum(store.nbytes for store in self._stores)

    def vector(self, vector: Vector | None) -> torch.Tensor | None:
        return None if vector is None else self.vectors[vector.name]

    def copy_page(self, source: int, target: int) -> None:
        old, new = (slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE) for page in (source, target))
        self.history[new] = self.history[old]
        for store in self._stores:
            store[:, :, new] = store[:, :, old]

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _allocate_buffers(self) -> dict[Buffer, torch.Tensor]:
        program, limits = self.config.program, self.config.limits
        rows, wide = {"tokens": limits.step_tokens, "outputs": limits.step_draws}, wide_buffers(program)
        memory = {
            (name, kind): self.zeros(rows[kind] * width, dtype=torch.float32 if name in wide else self.config.dtype)
            for (name, kind), width in buffer_widths(program).items()
        }
        return {
            buffer: memory[buffer.name, buffer.rows][: rows[buffer.rows] * buffer.width].view(-1, buffer.width)
            for buffer in program.buffers
        }

    def _position_table(self, kind: Rotary | Alibi) -> torch.Tensor:
        if isinstance(kind, Alibi):
            return torch.tensor(kind.slopes, dtype=torch.float32).to(self.device)
        frequencies = torch.tensor(kind.frequencies, dtype=torch.float32).to(self.device)
        angles = torch.arange(self.config.context, dtype=torch.float32, device=self.device)[:, None] * frequencies
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(kind.scale)

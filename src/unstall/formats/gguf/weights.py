"""A GGUF model's weights: the encoding that each matrix keeps, and sources that read them from the file."""

import math
from collections import Counter
from collections.abc import Callable
from functools import reduce

import numpy as np

from unstall.core.errors import UnsupportedError, warn
from unstall.core.sizes import format_bytes
from unstall.files.tensor_file import TensorFile
from unstall.formats.gguf.header import Extent
from unstall.formats.gguf.kinds import common_encoding
from unstall.formats.gguf.layout import RowRun
from unstall.formats.gguf.parts import Gguf
from unstall.ir.encodings import FLOAT16, FLOAT32, Blocks, Encoding, FloatName, Floats, lacks_sparse_kernels
from unstall.ir.spec import GatedMlp, ModelSpec, PlainMlp
from unstall.ir.views import Columns, Joined, Recomputed, Rescaled, Transposed
from unstall.ir.weights import CodedRows, Source, Weights
from unstall.quant.gguf_blocks import GgufBlocks

_FLATTENINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {"by rows": np.ravel, "by columns": np.transpose}
_OTHER_FILE = "choose a file of the model in Q8_0, Q6_K or Q4_K_M"


class GgufWeights:
    def __init__(self, model: Gguf, spec: ModelSpec, layout: dict[str, list[RowRun]]) -> None:
        self._model, self._layout = model, layout
        self._matrices: dict[str, list[RowRun]] = {}
        for name, runs in layout.items():
            for run in runs:
                if len(_row_shape(model.tensors[run.tensor], run)) == 1 and not run.flattened:
                    matrix = f"{name.rpartition('.')[0]}.{run.part}" if run.part else name
                    self._matrices.setdefault(matrix, []).append(run)
        kept = {
            name: reduce(common_encoding, (model.tensors[run.tensor].kind.encoding for run in runs))
            for name, runs in self._matrices.items()
        }
        for gate in [name for name in kept if name.endswith((".gate", ".expert_gate"))]:
            up = gate.replace("gate", "up")
            kept[gate] = kept[up] = common_encoding(kept[gate], kept[up])
        for name, runs in self._matrices.items():
            if isinstance(encoding := kept[name], Blocks) and not _has_whole_blocks(runs[0], encoding):
                kept[name] = FLOAT16
        self._not_sparse = [name for name in _predicted_matrices(spec) if lacks_sparse_kernels(kept.get(name))]
        kept |= dict.fromkeys(self._not_sparse)
        if isinstance(kept.get("positions"), Blocks):
            kept["positions"] = FLOAT32
        self._decoded = [name for name, encoding in kept.items() if encoding is None]
        self.stored: dict[str, Encoding] = {name: encoding or FLOAT16 for name, encoding in kept.items()}
        self._refuse_undecodable()

    def float_name(self) -> FloatName:
        """That of most layer matrices. For a quantised file, the 16-bit type that cannot overflow."""
        layers = [name for name in self.stored if name.startswith("layers.") and name not in self._decoded]
        commonest = Counter(self.stored[name] for name in layers).most_common(1)
        return commonest[0][0].name if commonest and isinstance(commonest[0][0], Floats) else "bfloat16"

    def open(self) -> Weights:
        model = self._model
        model.download()
        self._warn_of_decoding()

        def source(run: RowRun) -> Source:
            rows = _Rows(model.file_of(run.tensor), model.tensors[run.tensor], run)
            if run.scale != 1:
                return Rescaled(rows, run.scale, 0.0)
            if run.columns:
                return Columns(rows, run.columns)
            if run.transposed:
                return Transposed(rows)
            return Recomputed(rows, _FLATTENINGS[run.flattened]) if run.flattened else rows

        def joined(parts: list[Source]) -> Source:
            return parts[0] if len(parts) == 1 else Joined([(part, range(part.shape[0])) for part in parts])

        return {name: joined(list(map(source, runs))) for name, runs in self._layout.items()}

    def _refuse_undecodable(self) -> None:
        extents = self._model.tensors
        for kind, tensor in {extent.kind: name for name, extent in extents.items() if not extent.kind.encoding}.items():
            try:
                kind.decode(np.empty((0, 0), np.uint8))
            except NotImplementedError:
                raise UnsupportedError(
                    f"In {self._model.name}, {tensor!r:.80} has type {kind.name}, which the gguf package cannot "
                    f"decode. Upgrade that package, or {_OTHER_FILE}."
                ) from None

    def _warn_of_decoding(self) -> None:
        runs = [run for name in self._decoded for run in self._matrices[name]]
        if not runs:
            return
        extents = [self._model.tensors[run.tensor] for run in runs]
        kinds = sorted({extent.kind.name for extent in extents if extent.kind.encoding is None})
        predicted = {self._model.tensors[run.tensor].kind for name in self._not_sparse for run in self._matrices[name]}
        kinds += sorted(f"{kind.name} behind a predictor" for kind in predicted)
        cause = f"has no kernels for {', '.join(kinds)}" if kinds else "cannot fuse a gate and an up of these two types"
        sizes = [(len(run.rows) * extent.shape[-1], extent.kind) for run, extent in zip(runs, extents, strict=True)]
        before, after = sum(kind.row_bytes(count) for count, kind in sizes), sum(2 * count for count, _ in sizes)
        warn(
            f"unstall {cause}, so {len(self._decoded)} of the matrices of {self._model.name} are decoded as they "
            f"load. As 16-bit floats they take {format_bytes(after)} instead of {format_bytes(before)}, and time in "
            f"proportion. quantize= makes them small again, at some loss; better, {_OTHER_FILE}."
        )


def _predicted_matrices(spec: ModelSpec) -> list[str]:
    """Those that must be read a neuron at a time."""
    mlps = {at: layer.mlp for at, layer in enumerate(spec.layers) if isinstance(layer.mlp, PlainMlp | GatedMlp)}
    sparse = [at for at, mlp in mlps.items() if mlp.predictor]
    return [f"layers.{at}.{part}" for at in sparse for part in ("gate", "up", "down_t")]


def _has_whole_blocks(run: RowRun, encoding: Blocks) -> bool:
    """Blocks run along the file's rows."""
    is_cut = run.columns is not None and (encoding.span is None or len(run.columns) % encoding.span)
    return not (run.transposed or is_cut)


def _row_shape(extent: Extent, run: RowRun) -> tuple[int, ...]:
    return extent.shape[1:] if run.row_shape is None else run.row_shape


class _Rows:
    """A `Source` and a `CodedSource` over one run."""

    def __init__(self, file: TensorFile, extent: Extent, run: RowRun) -> None:
        self._file, self._kind, self._paired, self._strips = file, extent.kind, run.paired, run.strips
        self.shape = (len(run.rows), *_row_shape(extent, run))
        self._row_bytes = extent.kind.row_bytes(math.prod(self.shape[1:]))
        self._start = extent.start + run.rows.start * self._row_bytes

    def read(self, start: int, stop: int) -> np.ndarray:
        rows = self._stored(start, stop)
        return self._kind.decode(rows).reshape(len(rows), *self.shape[1:])

    def read_codes(self, encoding: Blocks, start: int, stop: int) -> CodedRows | None:
        own = self._kind.encoding
        if not isinstance(own, Blocks) or common_encoding(own, encoding) != encoding:
            return None
        blocks = GgufBlocks(own, self._stored(start, stop))
        return blocks if own == encoding else blocks.unpack().widened(encoding)

    def release(self) -> None:
        """Nothing is held between reads."""

    def _stored(self, start: int, stop: int) -> np.ndarray:
        stop = min(stop, self.shape[0])
        if self._strips and start < stop:
            taken, period = self._strips
            strip, within = np.divmod(np.arange(start, stop), taken)
            wanted = strip * period + within
            return self._file_rows(int(wanted[0]), int(wanted[-1]) + 1)[wanted - wanted[0]]
        if not self._paired:
            return self._file_rows(start, stop)
        first = start - start % self._paired
        whole_heads = self._file_rows(first, stop + -stop % self._paired)
        head, within = np.divmod(np.arange(start - first, stop - first), self._paired)
        half, pair = np.divmod(within, self._paired // 2)
        return whole_heads[head * self._paired + 2 * pair + half]

    def _file_rows(self, start: int, stop: int) -> np.ndarray:
        content = self._file.read(self._start + start * self._row_bytes, self._start + stop * self._row_bytes)
        return content.reshape(-1, self._row_bytes)

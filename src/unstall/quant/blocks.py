"""Quantised rows, unpacked: the meeting point of the code that chooses codes and the code that lays them out."""

from dataclasses import dataclass

import numpy as np

from unstall.ir.encodings import Blocks


@dataclass(frozen=True)
class BlockRows:
    encoding: Blocks
    codes: np.ndarray  # uint8 (rows, columns)
    factors: np.ndarray  # float32 (rows, spans)
    scales: np.ndarray | None = None  # (rows, groups); uint8 with a minimum, int8 without
    minimum_factors: np.ndarray | None = None  # float32 (rows, spans)
    minimums: np.ndarray | None = None  # int8 (rows, groups)

    def decode(self) -> np.ndarray:
        """The float32 values that these rows stand for."""
        encoding = self.encoding
        step = self._spread(self.factors, encoding.span) * self._spread(self.scales, encoding.group)
        if not encoding.minimum:
            return step * (self.codes.astype(np.float32) - 2 ** (encoding.bits - 1))
        lowest = self._spread(self.minimum_factors, encoding.span) * self._spread(self.minimums, encoding.group)
        return step * self.codes + lowest

    def _spread(self, values: np.ndarray | None, run: int | None) -> np.ndarray:
        columns = self.codes.shape[1]
        if values is None:
            return np.ones((), np.float32)
        return np.repeat(values.astype(np.float32), run or columns, axis=1)[:, :columns]

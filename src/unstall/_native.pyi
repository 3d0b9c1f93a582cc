"""The C++ core, from csrc/bindings.cpp. Whatever it cannot use safely raises ValueError."""

from collections.abc import Mapping, Sequence

import numpy as np

def instruction_sets() -> list[str]: ...
def request_amx() -> int: ...
def packed_bytes(encoding: str, rows: int, columns: int, /) -> int: ...
def neuron_bytes(encoding: str, rows: int, columns: int, /) -> int: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int, nodes: Sequence[tuple[int, Sequence[int]]], /) -> None: ...
    def pack(
        self,
        source: np.ndarray,
        source_kind: str,
        columns: int,
        importance: np.ndarray,
        encoding: str,
        out: np.ndarray,
        /,
    ) -> None: ...
    def pack_lossless(
        self, source: np.ndarray, source_kind: str, columns: int, out: np.ndarray, exceptions_at: int, /
    ) -> int: ...
    def rest(self) -> None: ...
    def rouse(self) -> None: ...
    def split_panels(self, panels: np.ndarray, encoding: str, rows: int, columns: int, out: np.ndarray, /) -> None: ...
    def time_reading(self, memory: np.ndarray, streams: int, prefetch_distance: int, /) -> float: ...

class Executor:
    def __init__(
        self,
        machine: Machine,
        limits: Mapping[str, float],
        buffers: Sequence[Mapping[str, float]],
        weights: Sequence[tuple[str, int, int, np.ndarray]],
        ops: Sequence[tuple[str, Mapping[str, float]]],
        pools: Sequence[Mapping[str, float]],
        stores: Sequence[tuple[str, Mapping[str, float]]],
        /,
    ) -> None: ...
    def run(
        self,
        tokens: np.ndarray,
        positions: np.ndarray,
        starts: np.ndarray,
        page_tables: np.ndarray,
        copies: Sequence[int],
        reads: np.ndarray,
        writes: np.ndarray,
        draws: bytes,
        operands: bytes,
        results: np.ndarray,
        first: int,
        stop: int,
        /,
    ) -> list[int]: ...
    def buffer(self, index: int, /) -> np.ndarray: ...
    def time_ops(self, on: bool, /) -> list[float]: ...
    def record_inputs(self, on: bool, /) -> list[bytes]: ...
    def cache_bytes(self) -> int: ...

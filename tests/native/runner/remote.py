"""Stands in for `unstall._native`, and passes each call to runner.cpp."""

import struct
import subprocess
from functools import partial

import numpy as np


def _encode(value):
    if isinstance(value, tuple):
        return b"".join(map(_encode, value))
    if isinstance(value, dict):
        return _encode(list(value.items()))
    if isinstance(value, list):
        return _encode((len(value), *value))
    if isinstance(value, str):
        value = value.encode()
    elif isinstance(value, int | float):
        value = struct.pack("d", value)
    elif isinstance(value, np.ndarray):
        value = value.tobytes()
    return struct.pack("Q", len(value)) + value


class Remote:
    def __init__(self, command):
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.Machine, self.Executor = partial(_Machine, self), partial(_Executor, self)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.communicate(timeout=60)
        assert self._process.returncode == 0, "the runner failed; its standard error says why"

    def alive(self):
        return self._process.poll() is None

    def call(self, *arguments, returns=(np.float64,)):
        self._process.stdin.write(_encode(arguments))
        self._process.stdin.flush()
        if complaint := self._read():
            raise ValueError(complaint.decode())
        return [np.frombuffer(self._read(), dtype) for dtype in returns]

    def _read(self):
        header = self._process.stdout.read(8)
        assert header, "the runner died; its standard error says why"
        return self._process.stdout.read(*struct.unpack("Q", header))

    def instruction_sets(self):
        return self.call("instruction_sets", returns=(np.uint8,))[0].tobytes().decode().split()

    def request_amx(self):
        return int(self.call("request_amx")[0][0])

    def packed_bytes(self, encoding, rows, columns):
        return int(self.call("packed_bytes", encoding, rows, columns)[0][0])

    def neuron_bytes(self, encoding, rows, columns):
        return int(self.call("neuron_bytes", encoding, rows, columns)[0][0])


class _Machine:
    def __init__(self, remote, instruction_set, threads, nodes):  # the system places the runner's threads
        self._remote, self.index = remote, int(remote.call("start", instruction_set, threads)[0][0])

    def pack(self, *arguments):
        (arguments[-1][:],) = self._remote.call("pack", self.index, *arguments, returns=(np.uint8,))

    def pack_lossless(self, *arguments):
        arguments[-2][:], end = self._remote.call("pack_lossless", self.index, *arguments, returns=(np.uint8, float))
        return int(end[0])

    def split_panels(self, *arguments):
        (arguments[-1][:],) = self._remote.call("split_panels", self.index, *arguments, returns=(np.uint8,))


class _Executor:
    def __init__(self, remote, machine, *description):
        self._remote = remote
        self._index, self._cache_bytes = map(int, remote.call("open", machine.index, *description)[0])

    def cache_bytes(self):
        return self._cache_bytes

    def run(self, tokens, positions, starts, tables, copies, reads, writes, draws, operands, results, *whole_range):
        arrays = (np.asarray(array, np.int32) for array in (tokens, positions, starts, tables, copies, reads, writes))
        drawn, results[:] = self._remote.call(
            "run", self._index, *arrays, draws, operands, results, returns=(np.int32, np.float32)
        )
        return drawn.tolist()

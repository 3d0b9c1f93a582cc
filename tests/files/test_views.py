"""Reading in blocks: the same values, no work repeated, and nothing kept."""

import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.checkpoints import checkpoint_of, tiny
from unstall.files.shards import open_shards
from unstall.ir.views import Joined, Transposed
from unstall.ir.weights import ArraySource


def in_blocks(source, rows):
    for start in range(0, source.shape[0], rows):
        block = source.read(start, min(start + rows, source.shape[0]))
        assert block.flags.c_contiguous and block.flags.aligned
        yield block
        source.release()


class Counted:
    def __init__(self, array):
        self.array, self.shape, self.values_read, self.releases = array, array.shape, 0, 0

    def read(self, start, stop):
        self.values_read += self.array[start:stop].size
        return self.array[start:stop]

    def release(self):
        self.releases += 1


@pytest.mark.parametrize("variant", ["llama", "gpt2", "falcon-40b", "phi3", "opt", "gemma2"])
def test_blocks_add_up_to_the_whole(variant):
    for source in checkpoint_of(tiny(variant).folder).open_weights().values():
        for rows in (1, 7):
            assert np.array_equal(np.concatenate([*in_blocks(source, rows)]), source.read(0, source.shape[0]))


def test_views_read_each_stored_value_once():
    array = np.arange(200 * 90, dtype=np.float32).reshape(200, 90)
    stored = Counted(array)
    assert np.array_equal(np.concatenate([*in_blocks(Transposed(stored), 4)]), array.T)
    assert (stored.values_read, stored.releases) == (array.size, 1)
    stored = Counted(array)
    joined = Joined([(stored, range(start, start + 10)) for start in range(190, -1, -10)])
    assert np.array_equal(np.concatenate([*in_blocks(joined, 7)]), array.reshape(20, 10, 90)[::-1].reshape(200, 90))
    assert stored.values_read == array.size


def test_parts_of_different_types_join():
    parts = [ArraySource(np.full((2, 2), 1.5, dtype)) for dtype in (np.float16, np.float32)]
    assert Joined([(part, range(2)) for part in parts]).read(1, 3).tolist() == [[1.5, 1.5]] * 2


def test_a_read_holds_only_its_own_rows(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": np.ones((2048, 1024), np.float32)}, path)
    tensor = open_shards([path])["a"]
    tracemalloc.start()
    try:
        assert sum(tensor.read(start, start + 256).sum() for start in range(0, 2048, 256)) == 2**21
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 2**16 and 2**20 <= peak < 2**20 + 2**17

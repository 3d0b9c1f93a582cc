"""Staging a `Step`: its values go to the device in one copy, and all that is static about it becomes a `Shape`."""

import struct
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from unstall.backends.torch.shapes import MOST_GRAPHED_TOKENS, Shape, Stage, bucket, power_of_two, shape_of
from unstall.backends.torch.slot_inputs import SlotInputs, run_starts
from unstall.backends.torch.state import State
from unstall.backends.traits.torch_tensors import PAGE_SIZE
from unstall.ir.sampling import Sampling
from unstall.ir.step import Draw, Step
from unstall.ir.stores import Store

_HOST_BUFFERS = 3  # two steps may be in flight while a third is written


class Setting(IntEnum):
    """The columns of `Inputs.settings`. From TEMPERATURE on they hold float32 bits."""

    TABLE = 0  # where the sequence's pages start in `Inputs.tables`
    LENGTH = 1  # of the history that the penalties see; 0 without penalties
    PROMPT_LENGTH = 2
    KEY_LOW = 3
    KEY_HIGH = 4
    TOP_K = 5
    TEMPERATURE = 6
    TOP_P = 7
    MIN_P = 8
    TYPICAL_P = 9
    REPETITION = 10
    FREQUENCY = 11
    PRESENCE = 12


class Places(NamedTuple):
    """Where a step's tokens are in one pool of pages."""

    slots: Any  # of each token
    tiles: Any  # (tiles, 4): first row, rows (0 in padding), start in `Inputs.tables`, first position


class Inputs(NamedTuple):
    """Views of one int32 buffer, padded to the shape."""

    shape: Shape
    tokens: Any
    positions: Any
    pools: dict[int | None, Places]
    rows: Any  # of each draw
    settings: Any  # (draws, len(Setting))
    recurrent: SlotInputs
    tables: Any  # the page tables, end to end, a pool at a time

    @property
    def slots(self) -> Any:
        """Of each token, in the history."""
        return self.pools[None].slots

    def places(self, store: Store) -> Places:
        return self.pools.get(store.window, self.pools[None])


class Stager:
    def __init__(self, state: State) -> None:
        self._state = state
        self._on_gpu = state.device.type == "cuda"
        self._device = state.working("inputs")
        size = len(self._device)
        self._hosts = [
            torch.zeros(size, dtype=torch.int32, device="cpu", pin_memory=self._on_gpu) for _ in range(_HOST_BUFFERS)
        ]
        self._copied = [torch.cuda.Event() for _ in self._hosts] if self._on_gpu else []
        self._pools = state.config.limits.pools
        self._turn = 0
        self._views: dict[Shape, Inputs] = {}
        self._offsets_of: list[bytes | None] = []

    def stage(self, step: Step, static_lengths: bool) -> Inputs:
        shape = self._shape(step, static_lengths)
        self._turn = (self._turn + 1) % _HOST_BUFFERS
        if self._on_gpu:
            self._copied[self._turn].synchronize()  # long done, unless a step was abandoned
        host = self._hosts[self._turn]
        views = _carve(shape, self._pools, host.numpy())
        used = len(host) - len(views.tables) + self._fill(views, step)
        self._device[:used].copy_(host[:used], non_blocking=True)
        if self._on_gpu:
            self._copied[self._turn].record()
        if Stage.OFFSETS in shape.stages and len(self._state.offsets):
            self._stage_offsets(step.draws, shape.draws)
        if shape.tokens > MOST_GRAPHED_TOKENS:
            return self.views(shape)
        if shape not in self._views:
            self._views[shape] = self.views(shape)
        return self._views[shape]

    def views(self, shape: Shape) -> Inputs:
        """Where a step of this shape has its inputs."""
        return _carve(shape, self._pools, self._device)

    def _shape(self, step: Step, static_lengths: bool) -> Shape:
        stages = Stage.NONE
        for draw in step.draws:
            stages |= _encode(draw.sampling, self._state.scores.shape[1])[0]
            if draw.bias is not None or draw.mask is not None:
                stages |= Stage.OFFSETS
        limits = self._state.config.limits
        shape = shape_of(np.diff(step.starts), len(step.draws), limits, bool(self._state.slots))._replace(stages=stages)
        if not static_lengths:
            return shape
        pages = power_of_two(max(4, int(step.positions.max()) // PAGE_SIZE + 1))
        return shape._replace(pages=pages, runs=bucket(len(run_starts(step)), limits) if shape.sequences else 0)

    def _fill(self, host: Inputs, step: Step) -> int:
        """Returns how much of `tables` is in use."""
        count, tile_tokens = len(step.tokens), host.shape.tile_tokens
        for view, values in ((host.tokens, step.tokens), (host.positions, step.positions)):
            view[:count], view[count:] = values, 0
        if host.shape.sequences:
            host.recurrent.fill(step)

        sequences = np.repeat(np.arange(len(step.page_tables)), np.diff(step.starts))
        page, slot = np.divmod(step.positions, PAGE_SIZE)
        firsts = np.flatnonzero((np.arange(count) - step.starts[sequences]) % tile_tokens == 0)
        owners = sequences[firsts]
        lengths = np.minimum(step.starts[owners + 1] - firsts, tile_tokens)
        width, used = int(page.max()) + 1, 0
        for pool, (slots, tiles) in host.pools.items():
            tables = step.paging(pool).tables[:, :width]
            host.tables[used : used + tables.size] = tables.ravel()
            slots[:count] = tables[sequences, page] * PAGE_SIZE + slot
            slots[count:] = self._pools[pool] * PAGE_SIZE
            tiles[: len(firsts)] = np.stack([firsts, lengths, used + owners * width, step.positions[firsts]], 1)
            tiles[len(firsts) :] = 0, 0, used, 0
            used += tables.size

        vocabulary = self._state.scores.shape[1]
        packed = b"".join(
            struct.pack(
                "=3iQ",
                draw.sequence * width,
                step.positions[draw.row] + 1 if draw.sampling.penalises else 0,
                draw.prompt_length,
                draw.key,
            )
            + _encode(draw.sampling, vocabulary)[1]
            for draw in step.draws
        )
        spare = host.shape.draws - len(step.draws)
        packed += (bytes(20) + _encode(Sampling(), vocabulary)[1]) * spare
        host.settings[:] = np.frombuffer(packed, np.int32).reshape(host.settings.shape)
        host.rows[:] = [draw.row for draw in step.draws] + [0] * spare
        return used

    def _stage_offsets(self, draws: tuple[Draw, ...], rows: int) -> None:
        """Spread biases and masks over whole rows. A bias seldom changes between steps, and then this does nothing."""
        biases = {row: draw.bias for row, draw in enumerate(draws) if draw.bias is not None}
        masks = {row: draw.mask for row, draw in enumerate(draws) if draw.mask is not None}
        content = [b"".join(map(np.ndarray.tobytes, biases[row])) if row in biases else None for row in range(rows)]
        if content == self._offsets_of and not masks:
            return
        self._offsets_of = []
        offsets = self._state.offsets[:rows].zero_()
        vocabulary = offsets.shape[1]
        if biases:
            places = np.concatenate(
                [row * vocabulary + bias.token_ids.astype(np.int64) for row, bias in biases.items()]
            )
            values = np.concatenate([bias.values for bias in biases.values()], dtype=np.float32)
            offsets.view(-1).index_copy_(0, self._send(places), self._send(values))
        if masks:
            words = np.full((rows, -(-vocabulary // 32)), -1, np.int32)
            for row, mask in masks.items():
                words[row] = mask.view(np.int32)[: words.shape[1]]
            bits = self._send(words)[..., None] >> torch.arange(32, dtype=torch.int32, device=offsets.device) & 1
            offsets.masked_fill_(bits.flatten(1)[:, :vocabulary] == 0, -torch.inf)
        else:
            self._offsets_of = content

    def _send(self, array: np.ndarray) -> torch.Tensor:
        host = torch.from_numpy(array)
        return (host.pin_memory() if self._on_gpu else host).to(self._state.device, non_blocking=True)


def _carve(shape: Shape, pools: Iterable[int | None], buffer: Any) -> Inputs:
    start = 0

    def take(size: int) -> Any:
        nonlocal start
        view = buffer[start : start + size]
        start += size + -size % 4  # Triton compiles anew for a pointer that is not 16-byte aligned
        return view

    tokens, positions = take(shape.tokens), take(shape.tokens)
    places = {pool: Places(take(shape.tokens), take(4 * shape.tiles).reshape(-1, 4)) for pool in pools}
    rows, settings = take(shape.draws), take(len(Setting) * shape.draws).reshape(shape.draws, len(Setting))
    reads, writes, earlier = (take(shape.tokens if shape.sequences else 0) for _ in range(3))
    sequences, runs = (take(2 * count).reshape(count, 2) for count in (shape.sequences, shape.runs))
    recurrent = SlotInputs(reads, writes, earlier, sequences, runs)
    return Inputs(shape, tokens, positions, places, rows, settings, recurrent, buffer[start:])


@lru_cache(maxsize=1024)
def _encode(how: Sampling, vocabulary: int) -> tuple[Stage, bytes]:
    """The stages that these settings need, and their columns from TOP_K on."""
    stages = Stage.PENALTIES if how.penalises else Stage.NONE
    top_k, top_p, min_p, typical_p = 0, 1.0, 0.0, 1.0
    if how.temperature > 0:
        top_k = how.top_k if how.top_k < vocabulary else 0
        top_p, min_p, typical_p = how.top_p, how.min_p, how.typical_p
        stages |= Stage.NOISE
        for stage, wanted in ((Stage.TOP_K, top_k > 0), (Stage.TOP_P, top_p < 1), (Stage.TYPICAL, typical_p < 1)):
            stages |= stage if wanted else Stage.NONE
    penalties = (how.repetition_penalty, how.frequency_penalty, how.presence_penalty)
    floats = np.clip([how.temperature, top_p, min_p, typical_p, *penalties], -3e38, 3e38)
    return stages, struct.pack("=i7f", top_k, *floats)

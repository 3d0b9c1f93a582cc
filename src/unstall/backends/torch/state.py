"""Everything that a program's ops read and write on one device. Allocated once, so that graphs can hold addresses."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from unstall.backends.torch import driver
from unstall.backends.torch.config import TorchConfig
from unstall.backends.torch.matrices import DeviceWeights
from unstall.backends.torch.memory import CacheMemory
from unstall.backends.traits.torch_tensors import PAGE_SIZE, Tensor, working_tensors
from unstall.core.errors import UnsupportedError
from unstall.ir.operands import Buffer, Vector
from unstall.ir.ops import Attend, AttendLatent
from unstall.ir.spec import Alibi, Rotary
from unstall.ir.step import SLOTS
from unstall.ir.stores import History, KeyValues, Latents, SlotStore, StoreEncoding


class State:
    def __init__(self, config: TorchConfig, weights: DeviceWeights) -> None:
        self.config = config
        self.device = config.device
        self.matrices, self.vectors, self.streamed = weights
        self._working = working_tensors(config.program, config.limits, config.arithmetic, config.context)
        self.buffers = self._allocate_buffers()

        positions = {op.attention.position for op in config.program.ops if isinstance(op, Attend | AttendLatent)}
        # Cosines then sines for each position, or a slope for each head.
        self.position_tables = {kind: self._position_table(kind) for kind in positions if kind}

        self.memory = CacheMemory(self.device, config.limits, driver.driver_of(self.device))
        self.history: torch.Tensor  # the token in each slot
        # Each is (keys and values, slots, KV heads, head size), or for latents (1, slots, 1, size).
        self.cache: dict[KeyValues | Latents, torch.Tensor] = {}
        self.scales: dict[KeyValues | Latents, torch.Tensor] = {}  # of the 8-bit ones: (1, slots, KV heads, 2)
        self._pools = {pool: self._allocate_pool(pool) for pool in config.limits.pools}
        self.slots = self._allocate_slots()

        self.offsets, self.scores, self.drawn = map(self.working, ("offsets", "scores", "drawn"))

    @property
    def logits(self) -> torch.Tensor:
        return self.buffers[self.config.program.logits]

    @property
    def padding_slot(self) -> int:
        """Of the history. The rows that pad a step have it, and no others."""
        return self.config.limits.pools[None] * PAGE_SIZE

    @property
    def cache_bytes(self) -> int:
        return sum(tensor.nbytes for tensors in (*self._pools.values(), self.slots.values()) for tensor in tensors)

    def vector(self, vector: Vector | None) -> torch.Tensor | None:
        return None if vector is None else self.vectors[vector.name]

    def copy_page(self, pool: int | None, source: int, target: int) -> None:
        old, new = (slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE) for page in (source, target))
        for tensor in self._pools[pool]:
            tensor[:, :, new] = tensor[:, :, old]

    def allocate(self, tensor: Tensor) -> torch.Tensor:
        return self.zeros(*tensor.shape, dtype=getattr(torch, tensor.dtype))

    def working(self, name: Hashable) -> torch.Tensor:
        """A new tensor, of the shape that the plan has counted under this name."""
        return self.allocate(self._working[name])

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def _allocate_pool(self, pool: int | None) -> list[torch.Tensor]:
        """The tensors of its stores, whose third dimension is the slots."""
        limits = self.config.limits
        # One page more than the scheduler has: the rows that pad a step to its bucket are stored there.
        slots = (limits.pools[pool] + 1) * PAGE_SIZE
        tensors = []
        # Stores of one shape share a tensor, so that a page is copied at once.
        alike: dict[tuple[int, int, int, StoreEncoding], list[KeyValues | Latents]] = defaultdict(list)
        for store in limits.stores_in(pool, self.config.program.stores):
            match store:
                case History():
                    self.history = self.zeros(slots, dtype=torch.int32)
                    tensors.append(self.history[None, None])
                case KeyValues():
                    alike[2, store.kv_heads, store.head_size, store.encoding].append(store)
                case Latents():
                    alike[1, 1, store.size, store.encoding].append(store)
                case _:
                    raise UnsupportedError(f"The torch back end has no store {type(store).__name__}.")
        for (parts, heads, size, encoding), stores in alike.items():
            tensors.append(
                self._paged(pool, len(stores), parts, slots, heads, size, dtype=self.config.dtype_of(encoding))
            )
            self.cache.update(zip(stores, tensors[-1], strict=True))
            if encoding == "int8":
                tensors.append(self._paged(pool, len(stores), 1, slots, heads, 2, dtype=torch.float16))
                self.scales.update(zip(stores, tensors[-1], strict=True))
        return tensors

    def _paged(self, pool: int | None, *shape: int, dtype: torch.dtype) -> torch.Tensor:
        return self.memory.allocate(pool, shape, dtype, rows=shape[0] * shape[1])

    def _allocate_slots(self) -> dict[SlotStore, torch.Tensor]:
        """Each is (slots, *store.shape), with a spare slot at the end."""
        alike = defaultdict(list)  # stores of one shape share a tensor, as torch rounds each up
        for store in self.config.program.stores:
            if isinstance(store, SlotStore):
                alike[store.shape].append(store)
        slots: dict[SlotStore, torch.Tensor] = {}
        for shape, stores in alike.items():
            whole = (len(stores), self.config.limits.slots + 1, *shape)
            slots.update(zip(stores, self.memory.allocate(SLOTS, whole, torch.float32, len(stores)), strict=True))
        return slots

    def _allocate_buffers(self) -> dict[Buffer, torch.Tensor]:
        program, limits = self.config.program, self.config.limits
        memory = {buffer.memory: self.working(buffer.memory) for buffer in program.widest_buffers}
        return {
            buffer: memory[buffer.memory][: limits.rows(buffer) * buffer.width].view(-1, buffer.width)
            for buffer in program.buffers
        }

    def _position_table(self, kind: Rotary | Alibi) -> torch.Tensor:
        if isinstance(kind, Alibi):
            return torch.tensor(kind.slopes, dtype=torch.float32).to(self.device)
        frequencies = torch.tensor(kind.frequencies, dtype=torch.float32).to(self.device)
        angles = (
            torch.arange(self._working[kind].shape[0], dtype=torch.float32, device=self.device)[:, None] * frequencies
        )
        return torch.cat([angles.cos(), angles.sin()], 1).mul_(kind.scale)

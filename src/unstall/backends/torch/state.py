"""Everything that a program's ops read and write on one device. Allocated once, so that graphs can hold addresses."""

from collections import defaultdict
from collections.abc import Hashable

import torch

from unstall.backends.torch.config import TorchConfig
from unstall.backends.torch.matrices import DeviceWeights
from unstall.backends.traits.torch_tensors import PAGE_SIZE, Tensor, working_tensors
from unstall.ir.operands import Buffer, Vector
from unstall.ir.ops import Attend
from unstall.ir.spec import Alibi, Rotary


class State:
    def __init__(self, config: TorchConfig, weights: DeviceWeights) -> None:
        self.config = config
        self.device = config.device
        self.matrices, self.vectors = weights
        self._working = working_tensors(config.program, config.limits, config.arithmetic, config.context)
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

        self.offsets, self.scores, self.drawn = map(self.working, ("offsets", "scores", "drawn"))

    @property
    def logits(self) -> torch.Tensor:
        return self.buffers[self.config.program.logits]

    @property
    def cache_bytes(self) -> int:
        return self.history.nbytes + sum(store.nbytes for store in self._stores)

    def vector(self, vector: Vector | None) -> torch.Tensor | None:
        return None if vector is None else self.vectors[vector.name]

    def copy_page(self, source: int, target: int) -> None:
        old, new = (slice(page * PAGE_SIZE, (page + 1) * PAGE_SIZE) for page in (source, target))
        self.history[new] = self.history[old]
        for store in self._stores:
            store[:, :, new] = store[:, :, old]

    def allocate(self, tensor: Tensor) -> torch.Tensor:
        return self.zeros(*tensor.shape, dtype=getattr(torch, tensor.dtype))

    def working(self, name: Hashable) -> torch.Tensor:
        """A new tensor, of the shape that the plan has counted under this name."""
        return self.allocate(self._working[name])

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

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

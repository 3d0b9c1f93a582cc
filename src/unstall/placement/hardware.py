"""All that the planner knows: the devices, which need not be this machine's, and the back end that runs on each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

from unstall.core.frozen import frozen
from unstall.ir.encodings import Encoding, Precision
from unstall.ir.operands import Weight
from unstall.ir.ops import Op
from unstall.ir.program import Program
from unstall.ir.step import Limits
from unstall.ir.stores import SlotStore, Store
from unstall.placement.settings import BackendSettings


class Costs(NamedTuple):
    """How near a back end comes to a device's bandwidth."""

    wide_share: float  # of the bandwidth, at which floats or bytes are read
    narrow_share: float  # the same for codes of under 8 bits
    op_seconds: float  # to start an op
    step_seconds: float  # the host's own time between two steps
    spread: tuple[float, float]  # how far below and above the model's figure a real one may lie


class Traits(Protocol):
    """What a back end publishes of itself, with no need to import it. It allocates by these same functions."""

    name: str
    is_host: bool  # it takes whatever no GPU holds, and its KV cache takes memory only as it fills
    cache_share: float  # of the memory that the weights leave. The rest stays with the user's program
    spare_pages: int  # allocated beyond those that the scheduler has
    spare_slots: int

    def limits(self, device: "Device", long_steps: bool = False) -> Limits:
        """With no pages yet. `long_steps` asks for those that suit a device with memory to spare."""

    def most_contexts(self, limits: Limits) -> int:
        """A KV cache of more whole contexts than this would never be used."""

    def precision(self, device: "Device", settings: BackendSettings) -> Precision: ...

    def check(self, program: Program) -> None:
        """Raise an `UnsupportedError` if the program is past the kernels' limits."""

    def weight_bytes(self, weight: Weight) -> int: ...

    def staging_bytes(self, ops: Sequence[Op]) -> int:
        """The memory in which these ops' streamed matrices take turns. They have no `weight_bytes`."""

    def rounding_bytes(self, ops: Sequence[Op], device: "Device") -> int:
        """What the device's allocator is expected to waste on these ops' weights."""

    def mapping_bytes(self, stores: Sequence[Store], device: "Device") -> int:
        """The most by which a cache that has yet to grow takes more than its pages and slots."""

    def token_bytes(self, store: Store) -> int:
        """What it keeps of each token. Raises an `UnsupportedError` for a store that the back end lacks."""

    def slot_bytes(self, store: SlotStore) -> int:
        """One state, with its padding."""

    def page_bytes(self, stores: Sequence[Store]) -> int:
        """A page of a pool that has these stores, with its padding."""

    def most_page_overhead(self) -> int:
        """By which `page_bytes` can exceed the `token_bytes` of its tokens' keys and values."""

    def working_bytes(self, program: Program, device: "Device", settings: BackendSettings, limits: Limits) -> int:
        """All that is neither weights, staging memory nor KV cache."""

    def costs(self, device: "Device") -> Costs: ...

    def products(self, device: "Device", encoding: Encoding) -> float:
        """The multiplications that it makes in a second of a long step."""


@frozen
class Device:
    name: str  # "cpu" or "cuda:N"
    backend: Traits
    memory: int  # all that the model may take there, the CUDA context included
    bandwidth: float  # bytes a second
    label: str = "the CPU"
    capability: tuple[int, int] | None = None  # a GPU's
    context_bytes: int = 0
    measured: bool = False  # the bandwidth was; otherwise it is published or assumed
    threads: int | None = None
    stands_in: bool = False  # a GPU's back end on the CPU, in the place of a GPU

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def best_effort(self) -> bool:
        """Triton uses no tensor cores on these."""
        return self.capability is not None and self.capability < (8, 0)

    @property
    def costs(self) -> Costs:
        return self.backend.costs(self)

    def precision(self, settings: BackendSettings) -> Precision:
        return self.backend.precision(self, settings)

    def weight_bytes(self, ops: Sequence[Op]) -> int:
        named = {weight.name: weight for op in ops for weight in op.weights}  # a tied embedding counts once
        return sum(map(self.backend.weight_bytes, named.values()))

    def state_bytes(self, stores: Iterable[Store], slots: int) -> int:
        """Of the slot stores among these."""
        return sum(slots * self.backend.slot_bytes(store) for store in stores if isinstance(store, SlotStore))

    def within(self, budget: int | None) -> "Device":
        return self if budget is None else replace(self, memory=min(self.memory, budget))


@frozen
class Hardware:
    cpu: Device
    gpus: tuple[Device, ...] = ()  # or their stand-ins

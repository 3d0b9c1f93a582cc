"""What was measured, as plain data. Findings are functions of these alone, so any machine's case can be replayed."""

from collections import Counter
from collections.abc import Mapping
from statistics import median
from typing import Literal

from unstall.core.frozen import frozen

# How the model was loaded, which decides how a fix is spelled.
Interface = Literal["command", "library", "drop-in", "accelerated", "transformers"]

# The kinds of time in a step.
HOST = "Python and dispatch"
MATRICES = "matrix products"
ATTENTION = "attention"
HEAD = "output head"
SAMPLING = "sampling"
OTHER = "other ops"
KERNELS = "kernels"  # where they cannot be told apart
ELSEWHERE = "offloaded layers"

_DISTURBED = 1.5  # a typical step over an undisturbed one. On a quiet machine it is 1.0 to 1.3


@frozen
class GpuInfo:
    name: str
    memory_bytes: int
    free_bytes: int | None = None
    capability: str = ""
    published_bandwidth: float | None = None  # bytes a second


@frozen
class Trouble:
    cause: str
    cure: str


@frozen
class NumaInfo:
    installed_nodes: int
    usable_nodes: int
    placed: bool  # each node holds the weights that its threads read
    switched_off: bool = False
    policy: str | None = None  # the user's, for memory
    balancing: bool = False  # the kernel's
    trouble: Trouble | None = None


@frozen
class MachineInfo:
    processor: str
    instruction_set: str
    cores: int  # physical ones that this process may use
    cpus: int  # the same with each core's other threads
    installed_cpus: int
    memory_bytes: int
    available_bytes: int
    bandwidth: float  # bytes a second, read by all usable cores
    cpu_quota: float | None = None  # a container's limits
    memory_limit: int | None = None
    cards: tuple[GpuInfo, ...] = ()
    driver: str | None = None
    torch: str | None = None
    triton: str | None = None
    card_trouble: Trouble | None = None  # why PyTorch cannot use the first GPU
    triton_launched_on: str | None = None
    triton_trouble: Trouble | None = None
    core_kinds: tuple[int, ...] = ()  # performance, efficiency and low-power cores, where there are several kinds
    spared_cores: int = 0  # low-power ones that `cores` leaves out
    numa: NumaInfo | None = None  # where there are several nodes


@frozen
class WeightGroup:
    """One part of a model on one device."""

    name: str
    device: str  # "cpu", "cuda:N" or "disk"
    encoding: str
    bytes: int
    read_bytes: int  # by one step


@frozen
class Profile:
    """One step that nothing disturbed."""

    seconds: Mapping[str, float]  # by kind of time; they add up to the step
    calls: int  # ops or kernels that the host issued

    @property
    def total(self) -> float:
        return sum(self.seconds.values())


@frozen
class Race:
    """The same layers, quantised as the model has them and in 16 bits."""

    quantized_seconds: float
    float_seconds: float
    share: float  # of the model's quantised weights, those that were timed


@frozen
class Outlook:
    """The planner's range for unstall on this machine."""

    precision: str
    device: str
    low_seconds: float
    high_seconds: float


@frozen
class Measurements:
    name: str
    interface: Interface
    weights: tuple[WeightGroup, ...]
    sequences: int
    prompt_tokens: int
    step_seconds: tuple[float, ...]  # of each step after the prompt's
    step_tokens: tuple[int, ...]  # computed by the first few of those steps
    profile: Profile
    floor_seconds: float  # to read a step's weights once, at each device's measured bandwidth
    threads: int | None = None
    busy_cores: float = 0.0  # this process's CPU time over the wall's
    card_utilization: float | None = None  # by NVML, from 0 to 1
    short_step_seconds: float | None = None  # after a prompt of one token, where steps computed more than they drew
    max_length: int | None = None  # of the texts that the caller makes, which may be longer than the measured one
    retimed_step_seconds: float | None = None  # with one thread a core, where that could be tried
    quantization: Race | None = None
    kernel_trouble: Trouble | None = None  # the model itself has fallen back to plain ops
    fetched_to: str | None = None  # the device that offloaded weights are brought to for each step
    cache_read_bytes: int = 0  # of keys and values, by one step, where an 8-bit cache is known to read them faster
    # These choose among fixes. No finding depends on them.
    kv_cache: str = "auto"
    cache_off: bool = False
    training: bool = False
    has_adapter: bool = False
    copyable: bool = True  # by `accelerate`
    outlook: tuple[Outlook, ...] | None = ()  # None if unstall cannot run the model
    notes: tuple[str, ...] = ()
    tool_format: str | None = None  # where unstall runs the model, and it has a chat template

    @property
    def engine(self) -> str:
        return "transformers" if self.interface == "transformers" else "unstall"

    @property
    def typical_step(self) -> float:
        return median(self.step_seconds)

    @property
    def slowdown(self) -> float:
        """A typical step over the best. Steps that recompute grow, and only the early ones are profiled."""
        like_profiled = self.step_seconds if self.short_step_seconds is None else self.step_seconds[:8]
        ratio = median(like_profiled) / self.profile.total
        return ratio if ratio > _DISTURBED else 1.0

    @property
    def step(self) -> float:
        """The model's own speed."""
        return self.typical_step / self.slowdown

    @property
    def on_gpu(self) -> bool:
        return is_gpu(self.fetched_to or "cpu") or any(is_gpu(part.device) for part in self.weights)

    @property
    def encoding(self) -> str:
        """Of most of the layers. In a small model, a head that was not quantised can outweigh them."""
        layers = Counter(part.encoding for part in self.weights if part.name.startswith("layers."))
        return next(iter(layers.most_common(1) or self.encodings.items()))[0]

    @property
    def read_bytes(self) -> int:
        return sum(part.read_bytes for part in self.weights)

    @property
    def devices(self) -> dict[str, int]:
        """The bytes that a step reads from each, the most first."""
        return self._read_by("device")

    @property
    def encodings(self) -> dict[str, int]:
        return self._read_by("encoding")

    def spent_on(self, *kinds: str) -> float:
        """Seconds of `step`."""
        return self.step * sum(self.profile.seconds.get(kind, 0.0) for kind in kinds) / self.profile.total

    def _read_by(self, attribute: str) -> dict[str, int]:
        read: Counter[str] = Counter()
        for part in self.weights:
            read[getattr(part, attribute)] += part.read_bytes
        return {key: size for key, size in read.most_common() if size}


def is_gpu(device: str) -> bool:
    return device not in ("cpu", "disk")

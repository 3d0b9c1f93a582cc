"""What a stage is made of. Only the standard library may be imported here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # "table" has its table's title, and the other keys are columns


@dataclass(frozen=True)
class Sizes:
    prompt: int = 128
    new: int = 128
    long_prompt: int = 1920
    host_prompt: int = 512
    long_context: int = 32768
    batches: tuple[int, ...] = (4, 16, 64)
    offline: int = 256  # prompts
    turns: int = 3
    step_rows: tuple[int, ...] = (1, 16, 512)
    layers: int = 8  # whose matmuls are timed in turn, so that none finds its weights in the GPU's cache


# The long prompt is still long enough for 8-bit prefill.
_TOY = Sizes(4, 4, 260, 16, 640, (2,), 3, 1, (1,), 1)


@dataclass(frozen=True)
class Setting:
    out: Path
    toy: bool = False
    on_cpu: bool = False
    llama: Path | None = None
    peers: Path | None = None
    mebibytes: float | None = None

    @property
    def sizes(self) -> Sizes:
        return _TOY if self.toy else Sizes()

    @property
    def device(self) -> str:
        return "cpu" if self.on_cpu else "cuda:0"

    @property
    def loading(self) -> dict[str, Any]:
        """Keywords with which a model does all of the work that it is given."""
        threads = 1 if self.toy else None
        return {"device": self.device, "backend": "torch", "threads": threads, "prefix_cache": False, "draft": None}

    @property
    def kit(self) -> Path:
        return self.out / "kit"

    @property
    def work(self) -> Path:
        return self.out / "work"

    @property
    def trained(self) -> Path:
        return _existing(self.work / "trained", "setup")

    def llama_program(self, name: str) -> Path:
        return _existing((self.llama or self.work / "llama-build/bin") / name, "llama-build")

    def packed(self, name: str) -> Path:
        return _existing(self.kit / name, "prepare")


def _existing(path: Path, stage: str) -> Path:
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Run `python -m benchmarks.gpu {stage}` first.")
    return path


@dataclass(frozen=True)
class Target:
    """For the last value that a job gives in a column."""

    column: str
    limit: float
    at_most: bool = False
    form: str = "{:.2f}x"
    fails: bool = False  # the job, if it is missed: the results are wrong, and not only slow


@dataclass(frozen=True)
class Job:
    """A generator of rows, which is given the `Setting` and the arguments, in a process of its own."""

    name: str
    function: str  # "module.function", in this package
    arguments: tuple[Any, ...] = ()
    targets: tuple[Target, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)
    needs_kernels: bool = False  # so that on the CPU it runs in Triton's interpreter


@dataclass(frozen=True)
class Stage:
    jobs: list[Job]
    side_by_side: bool = False  # for jobs that are not timed

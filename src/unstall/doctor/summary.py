"""What the terminal and the page both say."""

from itertools import groupby
from typing import Literal, NamedTuple

from unstall.core.frozen import frozen
from unstall.core.sizes import counted, format_bytes
from unstall.doctor.findings import HEALTHY, Finding, ms
from unstall.doctor.records import GpuInfo, MachineInfo, Measurements, NumaInfo, WeightGroup, is_gpu


@frozen
class Case:
    machine: MachineInfo
    model: Measurements | None
    findings: list[Finding]
    beside: Measurements | None = None  # the same checkpoint in unstall

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.id != HEALTHY]


class SpeedRow(NamedTuple):
    label: str
    low: float  # tokens a second, for each sequence
    high: float
    kind: Literal["model", "beside", "estimate", "limit"]

    @property
    def figure(self) -> str:
        return _rate(self.low) if self.low == self.high else f"{_rate(self.low)} to {_rate(self.high)}"


def verdict(case: Case) -> tuple[str, str]:
    """A word, and the figures behind it."""
    m, machine = case.model, case.machine
    if m is None:
        if case.faults:
            return "Not ready:", "models will run slower than this machine allows."
        cores = f"{counted(machine.cores, 'core')} at {gigabytes(machine.bandwidth)}"
        return "Ready:", f"{cores}, and {f'the {machine.cards[0].name}' if machine.cards else 'no NVIDIA GPU'}."
    speed = f"{ms(m.typical_step)} a token" + (f" ({ms(m.step)} at best)" if m.slowdown > 1 else "")
    if case.faults or not case.findings:
        return "Slow:" if case.faults else "No fault:", f"{speed}, where memory allows {ms(m.floor_seconds)}."
    share = m.floor_seconds / m.step
    return "Healthy:", f"{speed}, at {'' if share >= 0.995 else f'{share:.0%} of '}the memory's limit."


def setup(m: Measurements) -> str:
    threads = [counted(m.threads, "thread")] if m.threads else []
    batch = [f"batch of {m.sequences}"] if m.sequences > 1 else []
    return ", ".join([f"{m.engine} {m.encoding} on {' and '.join(m.devices)}", *threads, *batch])


def time_spent(m: Measurements) -> list[tuple[str, float]]:
    """Of a typical step, the largest first, without the crumbs."""
    spent = [(kind, m.spent_on(kind)) for kind in m.profile.seconds]
    return sorted(((kind, seconds) for kind, seconds in spent if seconds >= 0.005 * m.step), key=lambda row: -row[1])


def speeds(case: Case) -> list[SpeedRow]:
    m = case.model
    assert m is not None
    at_best = ", at best" if m.slowdown > 1 else ""
    rows = [SpeedRow(f"{m.engine} {m.encoding}{at_best}", 1 / m.step, 1 / m.step, "model")]
    if (ours := case.beside) is not None:
        rows.append(SpeedRow(f"unstall {ours.encoding}", 1 / ours.step, 1 / ours.step, "beside"))
    rows.append(SpeedRow(f"limit for {m.encoding}", 1 / m.floor_seconds, 1 / m.floor_seconds, "limit"))
    for outlook in (m.outlook or ()) if m.sequences == 1 else ():  # the planner's figures are for one sequence
        label = f"unstall {outlook.precision}" + ("" if is_gpu(outlook.device) == m.on_gpu else f", {outlook.device}")
        if label not in [row.label.removesuffix(", at best") for row in rows]:
            rows.append(SpeedRow(label, 1 / outlook.high_seconds, 1 / outlook.low_seconds, "estimate"))
    return rows


def notes(case: Case) -> list[str]:
    m = case.model
    if m is None:
        return []
    said = []
    if m.slowdown > 1:
        said.append("Other programs, threads or callbacks held most steps up. The figures are for the best.")
    if not case.findings:
        kind, seconds = time_spent(m)[0]
        said.append(f"Memory is not what holds it back: {seconds / m.step:.0%} of a step goes to {kind}.")
    return [*said, *m.notes]


def machine_facts(machine: MachineInfo) -> list[tuple[str, str]]:
    quota = f"; the container allows {machine.cpu_quota:g} CPUs" if machine.cpu_quota else ""
    limit = f"; the container allows {format_bytes(machine.memory_limit)}" if machine.memory_limit else ""
    gpus = [(name, len(list(same))) for name, same in groupby(map(_gpu, machine.cards))]
    return [
        ("processor", f"{machine.processor}, with the {machine.instruction_set} kernels"),
        ("cores", f"{machine.cores} usable, of {machine.installed_cpus} logical{quota}"),
        *_under("core kinds", _core_kinds(machine)),
        *_under("NUMA", _numa(machine.numa) if machine.numa else []),
        ("memory", f"{format_bytes(machine.available_bytes)} free of {format_bytes(machine.memory_bytes)}{limit}"),
        ("bandwidth", f"{gigabytes(machine.bandwidth)}, measured"),
        *([("gpu", f"{count} x {name}" if count > 1 else name) for name, count in gpus] or [("gpu", "none")]),
        *([("driver", machine.driver)] if machine.driver else []),
        ("PyTorch", machine.torch or "not installed; only GPUs and unstall.hf need it"),
        ("Triton", _triton(machine)),
    ]


def placement(weights: tuple[WeightGroup, ...]) -> list[tuple[str, str, str, int]]:
    """Runs of layers that are alike: their name, device, encoding and bytes."""

    def alike(numbered: tuple[int, WeightGroup]) -> tuple[str, str, str, int]:
        index, part = numbered
        kind, _, layer = part.name.partition(".")
        return kind, part.device, part.encoding, int(layer or index) - index

    rows, devices = [], list(dict.fromkeys(part.device for part in weights))
    for (_, device, encoding, _), run in groupby(
        enumerate(sorted(weights, key=lambda p: devices.index(p.device))), alike
    ):
        first, *rest = parts = [part for _, part in run]
        name = f"{first.name}-{rest[-1].name.partition('.')[2]}" if rest and "." in first.name else first.name
        rows.append((name, device, encoding, sum(part.bytes for part in parts)))
    return rows


def gigabytes(bandwidth: float) -> str:
    return f"{bandwidth / 1e9:,.{0 if bandwidth >= 1e11 else 1}f} GB/s"


def printable(text: str) -> str:
    """Names and messages come from files and other programs, and must not steer a terminal or reorder a page."""
    return "".join(character if character.isprintable() or character == "\n" else "?" for character in text)


def _rate(tokens: float) -> str:
    return f"{tokens:,.{0 if tokens >= 10 else 1 if tokens >= 1 else 2}f}"


def _under(name: str, lines: list[str]) -> list[tuple[str, str]]:
    return [("" if index else name, line) for index, line in enumerate(lines)]


def _core_kinds(machine: MachineInfo) -> list[str]:
    if not machine.core_kinds:
        return []
    counts = zip(machine.core_kinds, ("performance", "efficiency", "low-power"), strict=True)
    lines = [", ".join(f"{count} {kind}" for count, kind in counts if count) + "; each gets work by its speed"]
    if machine.spared_cores and not machine.cpu_quota:
        lines.append(f"The low-power ones are left out. To try them: threads={sum(machine.core_kinds)}")
    return lines


def _numa(numa: NumaInfo) -> list[str]:
    nodes = f"{numa.usable_nodes} of {numa.installed_nodes} nodes"
    if numa.trouble:
        return [f"{nodes}; weights are not placed on them:", numa.trouble.cause, numa.trouble.cure]
    if numa.switched_off:
        return [f"{nodes}; weights are not placed on them", "To place them: unset UNSTALL_NUMA"]
    if numa.policy:
        advice = ["To keep weights near their threads, set no memory policy"] * (numa.usable_nodes > 1)
        return [f"{nodes}; weights follow the policy {numa.policy}", *advice]
    if numa.usable_nodes == 1:
        return [f"{nodes}; weights are kept on it", "Allow more nodes for more bandwidth"]
    if not numa.placed:
        return [f"{nodes}; weights are not placed, with under 2 threads a node"]
    advice = ["Page balancing adds faults. Try: sysctl kernel.numa_balancing=0"] * numa.balancing
    return [f"{nodes}; each holds the weights that its threads read", *advice]


def _gpu(gpu: GpuInfo) -> str:
    published = f", {gigabytes(gpu.published_bandwidth)} published" if gpu.published_bandwidth else ""
    free = "" if gpu.free_bytes is None else f" ({gpu.free_bytes / gpu.memory_bytes:.0%} free)"
    return f"{gpu.name}, {format_bytes(gpu.memory_bytes)}{free}{published}"


def _triton(machine: MachineInfo) -> str:
    if machine.triton_launched_on == "cpu":
        return f"{machine.triton}; a kernel ran in its interpreter"
    if machine.triton_launched_on:
        return f"{machine.triton}; a kernel was built and ran on {machine.triton_launched_on}"
    if machine.triton is None:
        return "not installed" if machine.cards else "not installed; only GPUs need it"
    return f"{machine.triton}; " + ("a launch failed" if machine.triton_trouble else "not tried, with no GPU to use")

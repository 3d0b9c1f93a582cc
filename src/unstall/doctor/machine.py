"""Examines the machine. It neither imports torch nor starts the driver: a child process tries those."""

import ctypes
import json
import os
import platform
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from unstall.backends import native
from unstall.backends.native import host, numa, topology
from unstall.doctor import nvml, probe
from unstall.doctor.outlook import published_bandwidth
from unstall.doctor.records import GpuInfo, MachineInfo, NumaInfo, Trouble

PROBE_SECONDS = 90  # a first launch compiles C and PTX, after importing torch from a disk that may be cold
_BY_HAND = "To see more, run: python -m unstall.doctor.probe"


def examine_machine(root: Path = Path("/")) -> MachineInfo:
    cores, quota, installed = host.usable_cores(root), host.cpu_quota(root), os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else installed
    memory, limit = psutil.virtual_memory().total, host.memory_limit(root)
    kinds = topology.core_kinds(root)
    machine = MachineInfo(
        processor=_processor(),
        instruction_set=native.instruction_set(),
        cores=cores,
        cpus=max(cores, min(allowed, int(quota or allowed))),
        installed_cpus=installed,
        memory_bytes=memory,
        available_bytes=host.available_memory(root),
        bandwidth=native.measure_bandwidth(cores, undisturbed=True),
        cpu_quota=quota,
        memory_limit=limit if limit is not None and limit < memory else None,
        torch=_version("torch"),
        triton=_version("triton"),
        core_kinds=tuple(kinds) if max(kinds) < sum(kinds) else (),
        spared_cores=host.spared_cores(kinds),
        numa=_examine_nodes(cores, root),
    )
    return with_gpus(machine)


def _examine_nodes(threads: int, root: Path) -> NumaInfo | None:
    if (installed := topology.installed_nodes(root)) == 1:
        return None
    plan = numa.plan_nodes(threads, root)
    return NumaInfo(
        installed,
        len(topology.usable_nodes(root)),
        placed=bool(plan.threads),
        switched_off=not numa.is_wanted(),
        policy=plan.policy,
        balancing=topology.balances_pages(root),
        trouble=Trouble(plan.obstacle, plan.cure) if plan.obstacle else None,
    )


def with_gpus(machine: MachineInfo) -> MachineInfo:
    driver, listed = nvml.list_gpus()
    if not (listed or _has_driver() or os.environ.get("TRITON_INTERPRET") == "1"):
        return replace(machine, driver=driver)
    facts = _run_probe()
    seen = [GpuInfo(*gpu) for gpu in facts.get("cards", ())]
    if [gpu.name for gpu in seen] == [gpu.name for gpu in listed]:  # only NVML can tell what is free
        seen = [replace(gpu, free_bytes=other.free_bytes) for gpu, other in zip(seen, listed, strict=True)]
    hidden = [replace(gpu, published_bandwidth=published_bandwidth(gpu)) for gpu in listed]
    if listed and not seen:
        facts.setdefault("card_trouble", _why_hidden())
    cuda = facts.get("cuda") and f"CUDA {facts['cuda']}"
    return replace(
        machine,
        cards=tuple(seen or hidden),
        driver=", ".join(filter(None, (driver, cuda))) or None,
        torch=facts.get("torch", machine.torch),
        card_trouble=Trouble(*facts["card_trouble"]) if "card_trouble" in facts else None,
        triton_launched_on=facts.get("triton_launched_on"),
        triton_trouble=Trouble(*facts["triton_trouble"]) if "triton_trouble" in facts else None,
    )


def _run_probe() -> dict[str, Any]:
    # The child finds the packages that we find, and none that merely lie in the working folder.
    start = f"import sys; sys.path[:] = sys.argv[1:]; from {probe.__name__} import main; main()"
    command = [sys.executable, "-c", start, *filter(None, sys.path)]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS)
        last = "".join(done.stderr.decode(errors="replace").strip().splitlines()[-1:])[:200]
        output, ending = done.stdout, done.returncode and f"ended with status {done.returncode}{last and f' ({last})'}"
    except subprocess.TimeoutExpired as timeout:
        output, ending = timeout.stdout or b"", f"had not finished after {PROBE_SECONDS} seconds"
    facts: dict[str, Any] = {"trying": "gpu"}
    for line in output.decode(errors="replace").splitlines():
        if line.startswith(probe.PREFIX):
            facts |= json.loads(line.removeprefix(probe.PREFIX))
    if ending and "triton_launched_on" not in facts:
        facts.setdefault(f"{facts['trying']}_trouble", (f"the process that tried it {ending}", _BY_HAND))
    return facts


def _why_hidden() -> tuple[str, str]:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return f"CUDA_VISIBLE_DEVICES={visible!r} hides it", "unset CUDA_VISIBLE_DEVICES"
    return "NVML lists it, but CUDA cannot start", "Reinstall the NVIDIA driver, or give the container --gpus all."


def _has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")  # loading it starts nothing
    except OSError:
        return False
    return True


def _processor() -> str:
    with suppress(OSError):
        if named := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE):
            return named[1]
    return platform.processor() or platform.machine()


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None

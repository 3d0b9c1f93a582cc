"""What must be taken to a machine with no network, and setting it up there.

The command imports this file before it has unpacked the wheels, so other packages are imported where they are used.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.jobs import Row, Setting
from benchmarks.report import ROOT, processor

WEIGHTS, LLAMA = "trained.zip", "llama.tar.xz"
# Those that we need and that an image with torch and transformers seldom has. Each wheel suits any Python.
_WHEELS = ("gguf", "llguidance", "platformdirs")
_PROGRAMS = ("llama-bench", "llama-batched-bench")
_LLAMA_PARTS = ("CMakeLists.txt", "LICENSE", "cmake", "common", "ggml", "include", "licenses", "src", "tools", "vendor")
_UNUSED_FILES = ("miniaudio.h", "stb_image.h")  # large, and only for other programs
_LLAMA_OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DGGML_CUDA_NCCL=OFF"),
    "-DLLAMA_ALL_WARNINGS=OFF",  # some compilers give tens of thousands of lines
    "-DGGML_CUDA_FA_QUANTS=f16-f16;q8_0-q8_0",  # the caches that are timed. The others take minutes to compile
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP")),
)


def pack(setting: Setting) -> Iterator[Row]:
    from benchmarks.cpu.prepare import Peers, checkpoint
    from benchmarks.gpu import pocket

    shutil.rmtree(setting.kit, ignore_errors=True)
    setting.kit.mkdir()
    if not setting.toy:
        wanted = [f"{name}=={version(name)}" for name in _WHEELS]
        _run(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:", "-d", setting.kit, *wanted)
    if not setting.llama:
        peers = setting.peers or setting.work / "peers"
        source = ROOT / "tests/gpu/fake_llama" if setting.toy else Peers(peers).llama_source() / "vendor/llama.cpp"
        with tarfile.open(setting.kit / LLAMA, "w:xz") as archive:
            for part in _LLAMA_PARTS:
                if (source / part).exists():
                    archive.add(source / part, part, filter=_if_needed)
    room = setting.mebibytes and int(setting.mebibytes * 2**20) - sum(f.stat().st_size for f in setting.kit.iterdir())
    pocket.pack(_toy_checkpoint() if setting.toy else checkpoint("135M"), setting.kit / WEIGHTS, room)
    for file in sorted(setting.kit.iterdir()):
        yield {"table": "The kit", "File": file.name, "MiB": file.stat().st_size / 2**20}


def unpack_wheels(setting: Setting) -> Path:
    """Those that this Python lacks. Returns the folder that they are in."""
    folder = setting.work / "wheels"
    folder.mkdir(parents=True, exist_ok=True)
    for wheel in setting.kit.glob("*.whl"):
        name = wheel.name.partition("-")[0]
        if not find_spec(name) and not (folder / name).exists():
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
    return folder


def set_up(setting: Setting) -> Iterator[Row]:
    import torch

    from benchmarks.gpu import pocket
    from unstall.backends.gpus import choose_device
    from unstall.backends.torch import measure_bandwidth

    device = choose_device(setting.device)
    machine = {
        "GPU": "none" if setting.on_cpu else torch.cuda.get_device_name(device),
        "Copies, GB/s": measure_bandwidth(device) / 1e9,
        "Processor": f"{processor()}, {len(os.sched_getaffinity(0))} threads",
        "Software": ", ".join(f"{package} {version(package)}" for package in ("torch", "triton", "transformers")),
    }
    yield {"table": "The machine", **machine}
    if not find_spec("unstall._native"):
        build = setting.work / "core-build"
        options = [f"-DPython_EXECUTABLE={sys.executable}", "-DUNSTALL_SETS=best", "-DUNSTALL_PORTABLE=OFF"]
        _build(ROOT, build, options, ["all"])
        _run("cmake", "--install", build, "--prefix", ROOT / "src")
    pocket.unpack(setting.packed(WEIGHTS), setting.work / "trained")


def build_llama(setting: Setting) -> Iterator[Row]:
    """If it is stopped, the next run goes on from there."""
    if not setting.llama:
        source = setting.work / "llama-source"
        with tarfile.open(setting.packed(LLAMA)) as archive:
            archive.extractall(source, filter="data")  # with the same times, so that nothing is compiled again
        options = [*_LLAMA_OPTIONS, f"-DGGML_CUDA={'OFF' if setting.on_cpu else 'ON'}"]
        _build(source, setting.work / "llama-build", options, _PROGRAMS)
    devices = subprocess.check_output([setting.llama_program("llama-bench"), "--list-devices"], text=True)
    yield {"table": "llama.cpp", "Devices": devices}


def _if_needed(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
    path = Path(entry.name)
    is_backend = entry.isdir() and path.parent == Path("ggml/src") and path.name not in ("ggml-cpu", "ggml-cuda")
    return None if is_backend or path == Path("tools/server") or path.name in _UNUSED_FILES else entry


def _toy_checkpoint() -> Path:
    """Random, with rows long enough for every encoding."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.server.tiny import write_tiny_model

    folder = Path(tempfile.mkdtemp())
    write_tiny_model(folder)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, intermediate_size=256, num_hidden_layers=1, initializer_range=0.1)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def _build(source: Path, build: Path, options: list[str], targets: tuple[str, ...] | list[str]) -> None:
    _run("cmake", "-S", source, "-B", build, "-G", "Ninja", *options)
    _run("cmake", "--build", build, "-j", len(os.sched_getaffinity(0)), "--target", *targets)


def _run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)

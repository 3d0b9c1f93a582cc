"""Builds the runner for another processor, or with another compiler's checks."""

import platform
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.matrix import FULL_MATRIX
from unstall import _native

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
X86_SETS = ("avx2", "avxvnni", "avx512", "avx512vnni", "avx512bf16", "amx")
WINE = "wine"  # the kind of runner that .ci/cross builds for Windows


class Recipe(NamedTuple):
    sets: tuple[str, ...]
    compiler: str
    flags: str
    options: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()


QUICK = "-O1 -DUNSTALL_QUICK_BUILD"
SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
BUILDS = {
    "sanitized": Recipe(("avx2", "avx512vnni") if FULL_MATRIX else ("avx2",), "g++", f"{QUICK} {SANITIZERS}"),
    "emulated": Recipe(
        tuple(name for name in X86_SETS[1:] if FULL_MATRIX or name not in _native.instruction_sets()),
        "g++",
        QUICK,
        ("-DUNSTALL_STAND_INS=ON",),
    ),
    "arm": Recipe(
        ("neon",),
        "aarch64-linux-gnu-g++",
        QUICK,
        ("-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", "-DCMAKE_EXE_LINKER_FLAGS=-static"),
        ("qemu-aarch64", "-cpu", "max"),
    ),
    "clang": Recipe(X86_SETS if FULL_MATRIX else ("avx2",), "clang++", "-O2"),
}


def targets():
    """Each kind of runner, with each of its instruction sets."""
    on_linux = [(kind, name) for kind, recipe in BUILDS.items() for name in recipe.sets]
    return on_linux + [(WINE, name) for name in (*X86_SETS, "portable") if name != "amx"]


def build(kind):
    """The command that starts the runner."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the runner is built on x86-64 Linux")
    if kind == WINE:
        _require("wine")
        program = ROOT / "build/cross/win-64/runner.exe"
        if not program.exists():
            pytest.fail("there is no runner for Windows; `make cross` builds it")
        return ["env", "WINEDEBUG=-all", f"WINEPREFIX={program.parent / 'wine'}", "wine", str(program)]
    recipe, folder = BUILDS[kind], ROOT / "build" / f"runner-{kind}"
    _require("cmake", "ninja", recipe.compiler, *recipe.launcher[:1])
    if complaint := _compile(recipe, folder):
        pytest.fail(complaint, pytrace=False)
    return [*recipe.launcher, str(folder / "runner")]


def _require(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.fail(f"{program} is not installed; docs/internals/testing.md lists what is needed")


@cache
def _compile(recipe, folder):
    """What went wrong, if anything. It is returned and not raised, so that a failed build too runs only once."""
    import fcntl

    options = [f"-DCMAKE_CXX_COMPILER={recipe.compiler}", f"-DCMAKE_CXX_FLAGS={recipe.flags}", *recipe.options]
    options += ["-DCMAKE_BUILD_TYPE=None", f"-DUNSTALL_SETS={';'.join(recipe.sets)}"]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:  # pytest-xdist's workers share the build
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in (["cmake", "-S", HERE, "-B", folder, "-G", "Ninja", *options], ["ninja", "-C", folder]):
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                return done.stdout[-4000:] + done.stderr[-4000:]
    return None

"""A stand-in for Triton's driver: kernels compile for a chosen GPU as on it, and launches are only noted."""

import ast
import re
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from tempfile import NamedTemporaryFile
from unittest.mock import patch

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

# By compute capability: a typical GPU's multiprocessors, and the KiB of shared memory that one program may have.
GPUS = {70: (80, 96), 75: (40, 64), 80: (108, 163), 86: (82, 99), 90: (132, 227), 120: (170, 99)}
TENSOR_CORES = re.compile(r"\b[A-Z]+MMA\b")  # not HFMA2.MMA, which only moves a constant


class HostTensor(AssertionError):
    pass


@dataclass(eq=False)
class Compiled:
    name: str
    binary: bytes
    constants: dict | None = None
    threads: int = 0
    programs: int = 0  # in its last launch
    fuses: bool = False  # multiplies with adds

    @cached_property
    def spilled_bytes(self):
        return int(re.search(r"STACK:(\d+)", self._dump("-res-usage"))[1])

    @cached_property
    def registers(self):
        return int(re.search(r"REG:(\d+)", self._dump("-res-usage"))[1])

    @cached_property
    def shared_stores(self):
        """How many of its instructions write to shared memory."""
        return len(re.findall(r"\bSTSM?\b", self._dump("-sass")))

    @cached_property
    def uses_tensor_cores(self):
        return bool(TENSOR_CORES.search(self._dump("-sass")))

    @cached_property
    def loop(self):
        """The instructions of the loop that multiplies on tensor cores."""
        code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+([^;]+);", self._dump("-sass"))]
        jumps = [(int(to[1], 16), at) for at, text in code if (to := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))]
        loops = [[text for at, text in code if start <= at <= end] for start, end in jumps if start < end]
        return min((loop for loop in loops if any(map(TENSOR_CORES.search, loop))), key=len)

    @cached_property
    def loop_loads(self):
        """The bytes that a thread reads from global memory with each instruction of that loop."""
        loads = re.findall(r"\bLDG(?:STS)?\.[.\w]+", " ".join(self.loop))
        return [int(bits[1]) // 8 if (bits := re.search(r"\.[US]?(8|16|64|128)\b", load)) else 4 for load in loads]

    def _dump(self, what):
        with NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary)
            file.flush()
            return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, file.name], text=True)


class Driver:
    def __init__(self, capability):
        self.capability = capability
        self.utils = self
        self.launches = []

    def get_current_device(self):
        return self.capability  # Triton keeps compiled kernels by device

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        processors, kibibytes = GPUS[device]
        return {"multiprocessor_count": processors, "max_shared_mem": kibibytes * 1024}

    def load_binary(self, name, binary, shared, device):
        return object(), Compiled(name, binary), 0, 0, 1024

    def launcher_cls(self, source, metadata):
        names = source.fn.arg_names  # a longer path leads into a tuple
        constants = {names[path[0]]: value for path, value in source.constants.items() if len(path) == 1}
        return partial(_launch, constants, metadata)


def _launch(constants, metadata, x, y, z, stream, compiled, *arguments):
    if not all(argument.is_meta for argument in tree_leaves(arguments) if isinstance(argument, torch.Tensor)):
        raise HostTensor(f"passed to {compiled.name}")
    compiled.constants, compiled.threads, compiled.fuses = constants, 32 * metadata.num_warps, metadata.enable_fp_fusion
    compiled.programs = x * y * z
    triton.runtime.driver.active.launches.append(compiled)


def _comparing_as_in_3_6():
    from triton.compiler.code_generator import CodeGenerator  # which cannot be imported beside the interpreter

    def compare(generator, node, usual=CodeGenerator.visit_Compare):
        if isinstance(node.left, ast.Name) and isinstance(generator.visit(node.left), triton.language.tuple):
            raise TypeError("Triton 3.6, the oldest that we allow, cannot compare a tuple that holds a None")
        return usual(generator, node)

    return patch.object(CodeGenerator, "visit_Compare", compare)


@contextmanager
def pretend(capability):
    driver = Driver(capability)
    triton.runtime.driver.set_active(driver)
    try:
        with triton.knobs.language.scope(), _comparing_as_in_3_6():
            triton.knobs.language.default_fp_fusion = False  # as from Triton 3.10 on
            yield driver
    finally:
        triton.runtime.driver.set_active(None)


class DeviceOnly(TorchDispatchMode):
    """Refuses any host tensor, in a step that runs on the meta device."""

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if not all(x.is_meta for x in tree_leaves((arguments, keywords, result)) if isinstance(x, torch.Tensor)):
            raise HostTensor(f"in {function}")
        return result

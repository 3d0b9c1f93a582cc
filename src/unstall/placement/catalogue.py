"""Common NVIDIA GPUs, with the memory and bandwidth that their maker publishes."""

import difflib
import re
import reprlib
from typing import NamedTuple

from unstall.core.errors import ArgumentError


class GpuModel(NamedTuple):
    name: str
    gibibytes: int
    gigabytes_a_second: int
    capability: tuple[int, int]
    corrects_errors: bool = False  # in GDDR memory, which gives a sixteenth of itself to that

    @property
    def usable_bytes(self) -> int:
        return self.gibibytes * 2**30 * (15 if self.corrects_errors else 16) // 16

    @property
    def bandwidth(self) -> float:
        return 1e9 * self.gigabytes_a_second


# A name with no size, such as "a100", means the first GPU that begins with it.
GPUS = (
    GpuModel("T4", 16, 320, (7, 5), True),
    GpuModel("V100-16G", 16, 900, (7, 0)),
    GpuModel("V100-32G", 32, 900, (7, 0)),
    GpuModel("A10", 24, 600, (8, 6), True),
    GpuModel("A10G", 24, 600, (8, 6), True),
    GpuModel("A40", 48, 696, (8, 6), True),
    GpuModel("A100-40G", 40, 1555, (8, 0)),
    GpuModel("A100-80G", 80, 2039, (8, 0)),
    GpuModel("A100-80G PCIe", 80, 1935, (8, 0)),
    GpuModel("L4", 24, 300, (8, 9), True),
    GpuModel("L40S", 48, 864, (8, 9), True),
    GpuModel("H100", 80, 3350, (9, 0)),
    GpuModel("H100 PCIe", 80, 2000, (9, 0)),
    GpuModel("H100 NVL", 94, 3900, (9, 0)),
    GpuModel("H200", 140, 4800, (9, 0)),
    GpuModel("RTX 2080 Ti", 11, 616, (7, 5)),
    GpuModel("RTX 3060", 12, 360, (8, 6)),
    GpuModel("RTX 3060 Laptop", 6, 336, (8, 6)),
    GpuModel("RTX 3070", 8, 448, (8, 6)),
    GpuModel("RTX 3080", 10, 760, (8, 6)),
    GpuModel("RTX 3090", 24, 936, (8, 6)),
    GpuModel("RTX 4060", 8, 272, (8, 9)),
    GpuModel("RTX 4060 Laptop", 8, 256, (8, 9)),
    GpuModel("RTX 4060 Ti 16G", 16, 288, (8, 9)),
    GpuModel("RTX 4070", 12, 504, (8, 9)),
    GpuModel("RTX 4080", 16, 717, (8, 9)),
    GpuModel("RTX 4090", 24, 1008, (8, 9)),
    GpuModel("RTX 5080", 16, 960, (12, 0)),
    GpuModel("RTX 5090", 32, 1792, (12, 0)),
    GpuModel("RTX A6000", 48, 768, (8, 6)),
    GpuModel("RTX 6000 Ada", 48, 960, (8, 9)),
)

_SIZE = re.compile(r"(?<![a-z0-9])(\d{1,3}) *g(?:i?b)?(?![a-z])|(?<=100)[ _-]?([1-9]\d)(?:g(?:i?b)?|$)")
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|gpu|desktop|sxm\d?|dgxs|fhhl|lovelace|hbm\de?|[^a-z0-9]")
_LISTED = re.compile(r"^\s*gpu \d+:|\(uuid:.*")  # what `nvidia-smi -L` puts round a name
_GENERATION = re.compile(r"(?<=ada)[ _-]*gen[a-z]*\.*")  # "Ada Generation", which `nvidia-smi` may cut short
_LONGEST_NAME = 200


def find_gpu(name: str) -> GpuModel:
    """In any case and spacing, and as `nvidia-smi` writes it."""
    text = _GENERATION.sub("", _LISTED.sub("", name[:_LONGEST_NAME].lower())).strip()
    if text.endswith("..."):  # "RTX 3060 ..." is a Ti or a laptop's, and "A100-SXM..." has either size
        raise ArgumentError(f"The GPU's name, {reprlib.repr(name)}, is cut short. `nvidia-smi -L` prints it whole.")
    model, size = _parse(text)
    # A GPU whose PCIe or NVL form has other figures has a row for that form.
    for wanted in (model, model.replace("pcie", "").replace("nvl", "")):
        for gpu in GPUS:
            if _parse(gpu.name)[0] == wanted and _is_about(size, gpu.gibibytes):
                return gpu
    names = {gpu.name: _parse(gpu.name)[0] for gpu in GPUS}
    nearest = sorted(names, key=lambda known: -difflib.SequenceMatcher(None, model, names[known]).ratio())[:4]
    raise ArgumentError(
        f"There is no GPU called {reprlib.repr(name)} in the table. The nearest are {', '.join(nearest)}. "
        "Describe any other with --vram and --bandwidth, as in: --vram 24 --bandwidth 936"
    )


def _parse(name: str) -> tuple[str, int | None]:
    text = name.lower().replace("mobile", "laptop")
    size = _SIZE.search(text)
    return _NOISE.sub("", _SIZE.sub("", text)), int(size[1] or size[2]) if size else None


def _is_about(size: int | None, gibibytes: int) -> bool:
    return size is None or abs(size - gibibytes) <= gibibytes // 100  # an H200 is sold as 141 GB

"""Measurements as a run records them. The GPUs' figures are written to be plausible, and were not measured."""

from dataclasses import replace

import torch

from unstall.doctor import records
from unstall.doctor.records import GpuInfo, MachineInfo, Measurements, Outlook, Profile, WeightGroup

GIB = 2**30
ONE_CORE = MachineInfo(
    "A processor", "avx2", 1, 1, 64, 16 * GIB, 12 * GIB, bandwidth=2e10, torch="2.13.0", triton="3.6.0"
)
A100 = GpuInfo("NVIDIA A100-SXM4-80GB", 80 * GIB, 79 * GIB, "8.0", 2.039e12)
WITH_GPU = replace(ONE_CORE, cores=8, cpus=16, cards=(A100,), driver="580.65, CUDA 13.0", triton_launched_on="cuda:0")


class DecodedEachTime(torch.nn.Module):
    """8-bit weights that are made floats again for every product."""

    def __init__(self, linear):
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.register_buffer("scales", linear.weight.abs().amax(1, keepdim=True) / 127)
        self.register_buffer("codes", (linear.weight / self.scales).round().to(torch.int8))

    def forward(self, x):
        return x @ (self.codes.double() * self.scales.double()).to(x.dtype).T


def layers(*devices, encoding="float16", size=GIB):
    return tuple(WeightGroup(f"layers.{n}", device, encoding, size, size) for n, device in enumerate(devices))


def measured(milliseconds=None, **changes):
    """By default a healthy model of 14 GiB on the GPU. `milliseconds` has an undisturbed step's, by kind."""
    spent = milliseconds or {records.MATRICES: 8.4, records.ATTENTION: 0.5, records.HOST: 0.1}
    profile = Profile({kind: value / 1e3 for kind, value in spent.items()}, calls=1200)
    healthy = Measurements(
        name="org/model",
        interface="transformers",
        weights=layers(*["cuda:0"] * 14),
        sequences=1,
        prompt_tokens=16,
        step_seconds=tuple(profile.total * (1 + n % 3 / 50) for n in range(47)),
        step_tokens=(1, 1),
        profile=profile,
        floor_seconds=0.008,
        busy_cores=1.0,
        outlook=(Outlook("float16", "cuda:0", 0.008, 0.011), Outlook("int4", "cuda:0", 0.003, 0.0045)),
    )
    return replace(healthy, **changes)


def ids(report):
    return [finding.id for finding in getattr(report, "findings", report)]


def faults(report):
    return set(ids(report)) - {"at-memory-limit"}


def finding(report, name):
    return getattr(report, "findings", report)[ids(report).index(name)]

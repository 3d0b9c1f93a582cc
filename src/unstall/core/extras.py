"""The optional packages, and what to say when one is missing or too old.

A hint names the packages and not the extra. That works however unstall was installed: from a clone, a wheel or a
git URL.
"""

import re
import sys
from collections.abc import Iterable
from importlib.util import find_spec

from unstall.core.errors import UnstallError
from unstall.core.frozen import frozen


class MissingPackageError(UnstallError, ImportError):
    """An optional package is not installed, or is too old."""


@frozen
class Package:
    name: str  # as pip knows it
    module: str
    floor: str | None = None  # the oldest version that works

    @property
    def requirement(self) -> str:
        return f"{self.name}>={self.floor}" if self.floor else self.name


TORCH = Package("torch", "torch", "2.6")
TRANSFORMERS = Package("transformers", "transformers", "4.57")
TRITON = Package("triton", "triton", "3.6")
NVML = Package("nvidia-ml-py", "pynvml")

# The extras of pyproject.toml.
HF = (TORCH, TRANSFORMERS)
CUDA = (Package("torch", "torch", "2.11"), *([TRITON] if sys.platform == "linux" else []), NVML)
SERVER = (
    Package("fastapi", "fastapi", "0.115"),
    Package("uvicorn", "uvicorn", "0.30"),
    Package("prometheus-client", "prometheus_client", "0.20"),
)


def require(feature: str, packages: Iterable[Package]) -> None:
    """Raise one error that names every package that `feature` lacks. Imports none of them."""
    lacking = {package: fault for package in packages if (fault := shortfall(package))}
    if lacking:
        needs = " and ".join(package.name for package in lacking)
        raise MissingPackageError(f"{feature} needs {needs}: {'; '.join(lacking.values())}. {install_hint(lacking)}")


def install_hint(packages: Iterable[Package]) -> str:
    # Double quotes keep `>` from redirecting in sh, cmd and PowerShell alike.
    words = (f'"{package.requirement}"' if package.floor else package.name for package in packages)
    return f"Run: pip install {' '.join(words)}"


def shortfall(package: Package) -> str | None:
    """Why this package cannot be used, if it cannot."""
    from importlib import metadata

    if find_spec(package.module) is None:
        return f"{package.name} is not installed"
    try:
        version = metadata.version(package.name)
    except metadata.PackageNotFoundError:  # a vendor's build under another name, such as pytorch-triton
        return None
    if package.floor and _release(version) < _release(package.floor):
        return f"{package.name} {version} is older than {package.floor}"
    return None


def _release(version: str) -> list[int]:
    """The leading numbers, so that a build such as 2.6.0a0+git counts as 2.6.0."""
    return [int(number) for number in re.split(r"[^0-9.]", version)[0].split(".") if number]

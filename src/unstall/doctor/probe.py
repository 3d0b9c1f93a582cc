"""Tries the driver, PyTorch and Triton. Run as a child process, since any of them may crash or hang.

It prints a line of JSON for each thing learnt, so that the parent knows how far it came.
"""

import json
import os
import re
import warnings
from importlib.util import find_spec
from typing import Any

from unstall.backends.gpus import choose_device, find_driver
from unstall.core.errors import UnstallError

PREFIX = "unstall probe: "


def main() -> None:
    warnings.simplefilter("ignore")
    device = _try_the_gpu()
    if device is None and os.environ.get("TRITON_INTERPRET") == "1" and find_spec("torch"):
        device = "cpu"
    if device is None:
        return
    _say(trying="triton")
    from unstall.backends.torch import toolchain

    try:
        toolchain.launch_a_kernel(device)
    except Exception as error:
        _say(triton_trouble=toolchain.cause_and_cure(error))
    else:
        _say(triton_launched_on=device)


def _try_the_gpu() -> str | None:
    _say(trying="gpu")
    driver = find_driver()
    if driver is None or not driver.capabilities:
        return None
    gpus = [
        (gpu.label, gpu.memory, None, "{}.{}".format(*capability), gpu.bandwidth)
        for gpu, capability in zip(driver.gpus, driver.capabilities, strict=True)
    ]
    _say(cards=gpus, cuda="{}.{}".format(*driver.cuda))
    try:
        device = choose_device("cuda")
    except UnstallError as error:
        cause, *cure = re.split(
            r"(?<=\.) (?=Run: |Update |In unstall|`nvidia)", str(error).partition(": ")[2], maxsplit=1
        )
        _say(card_trouble=(cause.removesuffix("."), "".join(cure).removeprefix("Run: ")))
        return None
    import torch

    _say(torch=f"{torch.__version__}, built for CUDA {torch.version.cuda}")
    return device


def _say(**facts: Any) -> None:
    print(f"\n{PREFIX}{json.dumps(facts)}", flush=True)


if __name__ == "__main__":
    main()

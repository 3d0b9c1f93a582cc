"""The slow tests run on a few processors and GPUs, or with UNSTALL_FULL_MATRIX=1 on all of them."""

import os

FULL_MATRIX = os.environ.get("UNSTALL_FULL_MATRIX") == "1"


def cases(always, full):
    return list(dict.fromkeys([*always, *full] if FULL_MATRIX else always))

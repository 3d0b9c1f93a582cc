import os

import pytest

import unstall
from tests.support.checkpoints import copy_of, scratch
from tests.support.tokenizers import CHAT_TEMPLATE, write_llama_pieces


def pytest_configure():
    """Neither the tests nor the processes that they start may touch the user's own cache."""
    os.environ["UNSTALL_CACHE"] = str(scratch() / "packed")
    os.environ.pop("UNSTALL_CACHE_LIMIT", None)
    # Tests run side by side, and torch's idle threads would spin on the cores that the others need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama whose vocabulary has 320 rows and whose tokenizer has 318 entries. Token 2 ends a text."""
    made = copy_of("llama", tmp_path_factory.mktemp("llama"), bos_token_id=1, eos_token_id=2)
    (made / "generation_config.json").unlink()
    return write_llama_pieces(made, chat_template=CHAT_TEMPLATE)


@pytest.fixture(scope="session")
def model(folder):
    with unstall.load(folder, device="cpu") as loaded:
        yield loaded

import pytest

import unstall
from tests.support.checkpoints import copy_of
from tests.support.tokenizers import CHAT_TEMPLATE, write_llama_pieces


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

import json
from contextlib import ExitStack
from functools import cache

import pytest

import unstall
from tests.server.tiny import ROWS, write_tiny_model
from tests.support import tool_templates


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    """A tiny model whose vocabulary has the templates' special tokens."""
    folder = write_tiny_model(tmp_path_factory.mktemp("tools"), context=32768)
    pipeline = tool_templates.tokenizer_with("").codec.pipeline
    assert pipeline.get_vocab_size() <= ROWS
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": tool_templates.END}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    config = json.loads((folder / "config.json").read_text()) | {"bos_token_id": None, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="package")
def model_with(folder):
    """Takes a template, or the name of a shape."""
    with ExitStack() as stack:

        @cache
        def load(template, draft=None):
            template = tool_templates.TEMPLATES.get(template, template)
            options = {"device": "cpu", "threads": 1, "draft": draft, "chat_template": template}
            return stack.enter_context(unstall.load(folder, **options))

        yield load

"""From what a user named to its checkpoint. This is where the formats are told apart."""

from collections.abc import Sequence
from typing import Any

from unstall.families import modernise
from unstall.files.locate import Hub
from unstall.files.lora import ADAPTER_WEIGHTS
from unstall.files.shards import WEIGHT_FILES
from unstall.formats.checkpoint import Checkpoint
from unstall.formats.gguf.checkpoint import GgufCheckpoint, saved_gguf_config
from unstall.formats.gguf.choice import find
from unstall.formats.gguf.parts import Gguf
from unstall.formats.transformers.adapters import base_and_adapter, is_adapter, named_base
from unstall.formats.transformers.checkpoint import TransformersCheckpoint
from unstall.formats.transformers.config import CONFIG, saved_config
from unstall.load_options import LoadOptions, ModelName
from unstall.text.reading import VOCABULARY_FILES


def open_checkpoint(source: ModelName, options: LoadOptions) -> Checkpoint:
    """Downloads none of the model's weights. An adapter's are fetched, because they can change the spec."""
    needs: list[Sequence[str]] = [WEIGHT_FILES]
    if options.config is None:
        needs.append((CONFIG,))
    if options.tokenizer is None:
        needs.append(VOCABULARY_FILES)
    found = find(source, needs, options.revision, options.hub, or_else=ADAPTER_WEIGHTS)
    if isinstance(found, Gguf):
        return GgufCheckpoint(found, options)
    return TransformersCheckpoint(found, *base_and_adapter(found, options), options)


def read_config(source: ModelName, *, revision: str | None = None, hub: Hub = None) -> dict[str, Any]:
    """In today's transformers keys, whether or not the family is supported. Token ids stay as the file has them."""
    found = find(source, [(CONFIG,)], revision, hub, or_else=ADAPTER_WEIGHTS)
    if isinstance(found, Gguf):
        return saved_gguf_config(found)
    if CONFIG not in found.names() and is_adapter(found):
        found = named_base(found, hub)
    return modernise(found.name, saved_config(found))

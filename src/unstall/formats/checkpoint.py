"""`Checkpoint`: what the rest of unstall may ask of a model, whatever form it is stored in."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from unstall.ir.encodings import Encoding, FloatName
from unstall.ir.spec import ModelSpec
from unstall.ir.weights import Weights
from unstall.load_options import ModelName
from unstall.text import Tokenizer

if TYPE_CHECKING:
    from unstall.formats.draft_head import DraftHead
    from unstall.formats.embedding import EmbeddingSettings


class Checkpoint(Protocol):
    """Opening one downloads none of the model's weights. Its classes inherit the defaults here."""

    name: str  # as the user gave it
    spec: ModelSpec
    stored_dtype: FloatName
    stored: Mapping[str, Encoding]  # for each matrix. Empty where `stored_dtype` says it all
    config: Mapping[str, Any]  # in today's transformers keys
    longest_context: int  # what `context=` may ask for, where RoPE scaling reaches past the spec's
    generation: Mapping[str, Any]  # the settings of generation_config.json
    tokenizer: Tokenizer | None = None
    end_tokens: tuple[int, ...] = ()
    adapter: str | None = None  # the name of the LoRA that is merged in
    has_head: bool = True  # if not, it can only embed. Its spec then has a tied head, which takes no memory
    is_for_embedding: bool = False  # it says how to embed, as far as is known without asking the hub

    @property
    def is_downloaded(self) -> bool:
        return True

    def download(self) -> None:
        """Fetch and open the weights' files. They can change `spec`, `stored_dtype` and `has_head`."""

    def open_weights(self) -> Weights:
        """Downloads them if need be, and checks their shapes."""

    def identity(self) -> str | None:
        """Differs whenever `open_weights` would give other values. None where no files are open to vouch for that."""
        return None

    def neuron_counts(self) -> Sequence[np.ndarray] | None:
        """For each layer, how often each neuron of its MLP fired. None where there are no such statistics."""
        return None

    def embedding_settings(self) -> "EmbeddingSettings":
        """Downloads the files that say them, if need be."""
        from unstall.formats.embedding import EmbeddingSettings

        return EmbeddingSettings()

    def draft_head(self) -> "DraftHead":
        """The same one on every call. If it is known to have none, raises the error that says so."""
        from unstall.formats.draft_head import no_draft_head

        raise no_draft_head(self.name, "transformers keeps none in memory, so only a model loaded by name has one")

    def with_adapter(self, adapter: ModelName | None) -> "Checkpoint":
        """The same base model with this LoRA in place of any that it has, or with none."""

    def reopener(self) -> Callable[[], "Checkpoint"]:
        """A call that can be pickled, and opens the same files in another process."""


def identity_of(file_versions: Sequence[object], config: Mapping[str, Any]) -> str:
    import hashlib

    facts = [repr(file_versions), json.dumps(config, sort_keys=True, default=str)]
    return hashlib.sha256("\n".join(facts).encode()).hexdigest()

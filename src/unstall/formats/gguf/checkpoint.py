"""A GGUF or PowerInfer file. Its header says all but the weights' values, and is read without downloading them."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from unstall.core.errors import UnsupportedError
from unstall.families import architecture_of, modernise
from unstall.families.generation import resolve_generation
from unstall.files.folder import Files
from unstall.files.recognise import USE_ORIGINAL
from unstall.formats.checkpoint import Checkpoint, identity_of
from unstall.formats.gguf import layout, statistics
from unstall.formats.gguf.config import config_of, family_of, pooling_of, warn_if_relu, with_activation
from unstall.formats.gguf.parts import Gguf
from unstall.formats.gguf.vocabulary import sampling_settings, token_settings
from unstall.formats.gguf.weights import GgufWeights
from unstall.formats.tokenizer_files import checkpoint_tokenizer
from unstall.ir.weights import ArraySource, Weights
from unstall.load_options import LoadOptions, ModelName
from unstall.passes.lower import weight_shapes

if TYPE_CHECKING:
    from unstall.formats.draft_head import DraftHead
    from unstall.formats.embedding import EmbeddingSettings

_NO_ADAPTER = f"adapter= cannot be merged into a GGUF file, whose weights are already rounded. {USE_ORIGINAL}"


class GgufCheckpoint(Checkpoint):
    def __init__(self, model: Gguf, options: LoadOptions) -> None:
        if options.adapter not in (None, False):
            raise UnsupportedError(_NO_ADAPTER)
        self.name, self._model, self._options = model.name, model, options
        values = saved_gguf_config(model) if options.config is None else modernise(model.name, options.config)
        if options.activation:
            values = with_activation(model, values, options.activation)
        self._values = values

        architecture = architecture_of(model.name, values, options.context)
        self.spec, self.longest_context = layout.fit(model, architecture.spec), architecture.longest_context
        self._weights = GgufWeights(model, self.spec, layout.lay_out(model, self.spec))
        self.stored_dtype, self.stored = self._weights.float_name(), self._weights.stored
        self.is_for_embedding = pooling_of(model) is not None
        self.has_head = not (self.is_for_embedding and self.spec.head.tied)
        if options.activation is None:
            warn_if_relu(model, self.spec)

        self.tokenizer = checkpoint_tokenizer(model, values, options)
        generation = {**{key: values.get(key) for key in token_settings(model)}, **sampling_settings(model)}
        repaired, self.generation, self.end_tokens = resolve_generation(
            model.name, values, generation, self.tokenizer, self.spec.vocabulary
        )
        self.config = {"dtype": self.stored_dtype, **repaired}

    @property
    def is_downloaded(self) -> bool:
        return self._model.is_open

    def download(self) -> None:
        self._model.files.fetch(list(statistics.statistics_files(self._model).values()))
        self._model.download()

    def open_weights(self) -> Weights:
        shapes, weightless = weight_shapes(self.spec), family_of(self._model)[1].weightless
        return {**self._weights.open(), **{name: ArraySource(np.ones(shapes[name], np.float32)) for name in weightless}}

    def identity(self) -> str | None:
        return identity_of(self._model.versions(), self._values) if self.is_downloaded else None

    def neuron_counts(self) -> Sequence[np.ndarray] | None:
        return self._neuron_counts

    def embedding_settings(self) -> "EmbeddingSettings":
        from unstall.formats.embedding import EmbeddingSettings

        return EmbeddingSettings(pooling_of(self._model) or "last")

    def draft_head(self) -> "DraftHead":
        return self._draft_head

    def with_adapter(self, adapter: ModelName | None) -> Checkpoint:
        if adapter is not None:
            raise UnsupportedError(_NO_ADAPTER)
        return self

    def reopener(self) -> Callable[[], Checkpoint]:
        return partial(_reopen, self.name, self._model.files, self._model.parts, self._options)

    @cached_property
    def _draft_head(self) -> "DraftHead":
        from unstall.formats.gguf.draft_head import GgufDraftHead

        return GgufDraftHead(self, self._model, self._values, self._options.context)

    @cached_property
    def _neuron_counts(self) -> Sequence[np.ndarray] | None:
        return statistics.neuron_counts(self._model, self.spec)


def saved_gguf_config(model: Gguf) -> dict[str, Any]:
    return {**config_of(model), **token_settings(model)}


def _reopen(name: str, files: Files, parts: Sequence[str], options: LoadOptions) -> Checkpoint:
    return GgufCheckpoint(Gguf(name, files, parts), options)

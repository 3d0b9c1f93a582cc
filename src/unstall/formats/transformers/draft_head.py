"""The draft head among a transformers checkpoint's tensors. Its shards are fetched only if it is asked for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from unstall.core.errors import CheckpointError
from unstall.families import FAMILIES, draft_head_of, types_with_draft_heads
from unstall.families.binding import bind, is_in_tower
from unstall.families.config import MAX_LAYERS, Config
from unstall.files.folder import Files
from unstall.files.shards import open_shards, shard_names, versions
from unstall.files.tensor_file import StoredTensor
from unstall.formats.checkpoint import Checkpoint, identity_of
from unstall.formats.draft_head import family_has_none, no_draft_head, with_ends_of
from unstall.formats.transformers.quantised import quantisation_of
from unstall.ir.encodings import Encoding
from unstall.ir.spec import ModelSpec
from unstall.ir.weights import Source, Weights


class TransformersDraftHead:
    def __init__(
        self,
        model: Checkpoint,
        files: Files,
        values: Mapping[str, Any],
        quantiser: Mapping[str, Any],
        context: int | None,
    ) -> None:
        self._model, self._files, self._values, self._quantiser = model, files, values, quantiser
        name, form = files.name, FAMILIES[values["model_type"]].draft_head
        if form is None:
            raise family_has_none(name, values["model_type"], types_with_draft_heads())
        if not Config(name, values).count(form.count_key, form.usual_count, MAX_LAYERS, least=0):
            raise no_draft_head(name, f"its config counts no {form.count_key}")
        self._architecture = draft_head_of(name, values, context)
        self._tensors: dict[str, StoredTensor] = {}
        self._weights: Weights = {}
        quantisation = quantisation_of(name, quantiser, {})
        self.stored: Mapping[str, Encoding] = quantisation.expected(self._architecture) if quantisation else {}
        shards = []
        with suppress(CheckpointError):  # a plan needs only the config
            shards = self._shard_names()
        if shards and all(map(files.is_local, shards)):
            self.download()

    @property
    def spec(self) -> ModelSpec:
        return with_ends_of(self._model.spec, self._architecture.spec)

    def download(self) -> None:
        if self._tensors:
            return
        name, architecture = self._files.name, self._architecture
        found = open_shards(self._files.fetch(self._shard_names()))
        tensors = {key: tensor for key, tensor in found.items() if is_in_tower(architecture, key)}
        if not tensors:
            raise self._left_out()
        sources: Mapping[str, Source] = tensors
        if quantisation := quantisation_of(name, self._quantiser, tensors):
            _, sources = quantisation.join(replace(architecture, towers=()), tensors)
        self._weights = bind(name, architecture, sources, tied=False)
        if quantisation:
            kept = quantisation.kept(architecture.spec, self._weights)
            kept.warn_of_decoding(f"the draft head of {name}", None)
            self.stored = kept.stored
        self._tensors = tensors

    def open_weights(self) -> Weights:
        self.download()
        return self._weights

    def identity(self) -> str | None:
        return identity_of([self._model.identity(), *versions(self._tensors)], self._values)

    def _shard_names(self) -> list[str]:
        if names := shard_names(self._files, lambda tensor: not is_in_tower(self._architecture, tensor)):
            return names
        raise self._left_out()

    def _left_out(self) -> Exception:
        why = f"it lacks the tensors of {self._architecture.towers[0]}, which fine-tunes and quantisers often leave out"
        return no_draft_head(self._files.name, why)

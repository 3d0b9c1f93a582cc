"""The draft head in a GGUF file: one more block, after the model's own."""

from collections.abc import Mapping
from typing import Any

from unstall.families import FAMILIES, draft_head_of, types_with_draft_heads
from unstall.formats.checkpoint import Checkpoint
from unstall.formats.draft_head import family_has_none, no_draft_head, with_ends_of
from unstall.formats.gguf import layout
from unstall.formats.gguf.parts import Gguf
from unstall.formats.gguf.weights import GgufWeights
from unstall.ir.weights import Weights


class GgufDraftHead:
    def __init__(self, model: Checkpoint, file: Gguf, values: Mapping[str, Any], context: int | None) -> None:
        if FAMILIES[values["model_type"]].draft_head is None:
            raise family_has_none(file.name, values["model_type"], types_with_draft_heads())
        block = len(model.spec.layers)
        if not layout.drafting_tensors(file, block):
            raise no_draft_head(file.name, "the file has no nextn tensors, which many converters leave out")
        configured = draft_head_of(file.name, values, context).spec
        self.spec = with_ends_of(model.spec, layout.fit(file, configured, block))
        self._weights = GgufWeights(file, self.spec, layout.lay_out_draft_head(file, self.spec, block))
        self.stored, self._model = self._weights.stored, model

    def download(self) -> None:
        self._model.download()

    def open_weights(self) -> Weights:
        return self._weights.open()

    def identity(self) -> str | None:
        return self._model.identity()

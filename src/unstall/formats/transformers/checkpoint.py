"""A config.json with safetensors or .bin files, and perhaps a LoRA."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING

from unstall.core.errors import ArgumentError, CheckpointError, warn
from unstall.families import architecture_of, modernise
from unstall.families.binding import bind, fit, is_in_tower, lacks_head, stored_dtype, with_head_tied
from unstall.families.generation import resolve_generation
from unstall.files.folder import Files
from unstall.files.lora import Lora
from unstall.files.shards import WEIGHT_FILES, open_shards, shard_names, versions
from unstall.files.tensor_file import FileChanged, StoredTensor
from unstall.formats.checkpoint import Checkpoint, identity_of
from unstall.formats.tokenizer_files import checkpoint_tokenizer
from unstall.formats.transformers.adapters import find_adapter, read_adapter
from unstall.formats.transformers.config import CONFIG, MODULES, saved_config
from unstall.formats.transformers.mxfp4 import stored_encodings, with_halves_joined
from unstall.formats.transformers.quantised import quantisation_of, quantiser_settings
from unstall.ir.encodings import Encoding
from unstall.ir.weights import Source, Weights
from unstall.load_options import LoadOptions, ModelName
from unstall.text.reading import VOCABULARY_FILES

if TYPE_CHECKING:
    from unstall.formats.draft_head import DraftHead
    from unstall.formats.embedding import EmbeddingSettings
    from unstall.formats.transformers.prequantised.keeping import Kept


class TransformersCheckpoint(Checkpoint):
    def __init__(self, named: Files, base: Files, adapter: Files | None, options: LoadOptions) -> None:
        """`named` is what the user named, which is `base` or an adapter for it."""
        if options.activation is not None:
            raise ArgumentError(
                f"activation is for GGUF files, which name none. The config of {base.name} names its own."
            )
        self._named, self._base, self._adapter_files, self._options = named, base, adapter, options
        self.name, self.adapter = named.name, adapter.name if adapter else None

        # The config comes first, so that a model which cannot run costs one small download.
        self._values = modernise(base.name, saved_config(base) if options.config is None else options.config)
        self._quantiser = quantiser_settings(base.name, self._values, base)
        quantisation = quantisation_of(base.name, self._quantiser, {})
        self._configured = architecture_of(base.name, self._values, options.context)
        self.longest_context = self._configured.longest_context
        self._lora: Lora | None = None
        self._lora_versions: list[object] = []
        if adapter:
            self._lora, self._lora_versions = read_adapter(adapter)
        self._tensors: dict[str, StoredTensor] | None = None
        self._fit_to({})
        self.stored: Mapping[str, Encoding] = stored_encodings(self._values, self.spec, {})
        self._prequantised: tuple[Weights, Kept] | None = None

        # A fine-tune's own tokenizer has the tokens and the chat template that it was trained with.
        tokenizer_files = named if named.first(VOCABULARY_FILES) else base
        self.tokenizer = checkpoint_tokenizer(tokenizer_files, self._values, options)
        self._warn_of_pipeline_code()
        self.config, self.generation, self.end_tokens = resolve_generation(
            base.name, self._values, base.json("generation_config.json"), self.tokenizer, self.spec.vocabulary
        )
        self.is_for_embedding = any(MODULES in files.names() for files in (named, base))
        self._open_local_weights()
        if quantisation and not self.is_downloaded:
            self.stored = quantisation.expected(self._architecture, self._lora)

    @property
    def is_downloaded(self) -> bool:
        return self._tensors is not None

    def download(self) -> None:
        if self._tensors is not None:
            return
        name, tensors = self._base.name, open_shards(self._base.fetch(self._shard_names()))
        sources: Mapping[str, Source] = tensors
        if quantisation := quantisation_of(name, self._quantiser, tensors):
            self._configured, sources = quantisation.join(self._configured, with_halves_joined(name, tensors))
        if lacks_head(self._configured, sources) and self._was_saved_without_head():
            self._configured, self.has_head = with_head_tied(self._configured), False
        self._fit_to(sources)
        stored = stored_encodings(self._values, self.spec, tensors)
        if quantisation:  # a matrix's encoding is that of its modules, so they are bound now
            weights = self._bind(sources)
            kept = quantisation.kept(self.spec, weights)
            self._prequantised, stored = (weights, kept), {**stored, **kept.stored}
        self.stored, self._tensors = stored, tensors

    def open_weights(self) -> Weights:
        self.download()
        if self._prequantised is None:
            return self._bind(with_halves_joined(self._base.name, self._tensors or {}))
        weights, kept = self._prequantised
        kept.warn_of_decoding(self._base.name, self._options.quantize)
        return weights

    def identity(self) -> str | None:
        if self._tensors is None:
            return None
        return identity_of([*versions(self._tensors), *self._lora_versions, self._quantiser], self._values)

    def embedding_settings(self) -> "EmbeddingSettings":
        from unstall.formats.transformers.sentence_files import read_settings

        config = self._base.json(CONFIG) or {}
        return read_settings(self._with_modules() or self._base, config, self.spec.output_width, self.has_head)

    def draft_head(self) -> "DraftHead":
        return self._draft_head

    def with_adapter(self, adapter: ModelName | None) -> Checkpoint:
        files = None if adapter is None else find_adapter(adapter, self._options)
        return TransformersCheckpoint(self._named, self._base, files, self._options)

    def reopener(self) -> Callable[[], Checkpoint]:
        return partial(TransformersCheckpoint, self._named, self._base, self._adapter_files, self._options)

    @cached_property
    def _draft_head(self) -> "DraftHead":
        from unstall.formats.transformers.draft_head import TransformersDraftHead

        return TransformersDraftHead(self, self._base, self._values, self._quantiser, self._options.context)

    def _with_modules(self) -> Files | None:
        for files in (self._named, self._base):
            files.complete()  # transformers fills the cache without sentence-transformers' files
            if MODULES in files.names():
                return files
        return None

    def _was_saved_without_head(self) -> bool:
        """If not, a missing head is damage. Qwen3-Embedding names a class that has one, and says so by its modules."""
        classes = self._values.get("architectures")
        name = str(classes[0]) if isinstance(classes, list) and classes else ""
        return (name.endswith("Model") and not name.endswith("HeadModel")) or self._with_modules() is not None

    def _shard_names(self) -> list[str]:
        return shard_names(self._base, partial(is_in_tower, self._configured))

    def _bind(self, tensors: Mapping[str, Source]) -> Weights:
        return bind(self._base.name, self._architecture, tensors, self._configured.spec.head.tied, self._lora)

    def _fit_to(self, tensors: Mapping[str, Source]) -> None:
        self._architecture = fit(self._configured, tensors, self._lora)
        self.spec = self._architecture.spec
        self.stored_dtype = stored_dtype(self._values, self._architecture, tensors)

    def _open_local_weights(self) -> None:
        base = self._base
        try:
            if any(map(base.is_local, WEIGHT_FILES)) and all(map(base.is_local, self._shard_names())):
                self.download()
        except FileChanged:
            raise
        except CheckpointError:
            pass  # a plan needs only the config. Whoever needs the weights calls `download`, and gets this error

    def _warn_of_pipeline_code(self) -> None:
        saved = self._base.json(CONFIG) or self._options.config or {}  # `modernise` drops the key
        if saved.get("custom_pipelines") and self._options.chat_template is None:
            warn(
                f"{self._base.name} wraps its prompts in pipeline code of its own, which was not run. "
                "Write prompts in the form that its model card shows, or give that form as chat_template=."
            )

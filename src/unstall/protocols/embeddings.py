"""OpenAI's /v1/embeddings."""

import base64
from collections.abc import Iterable
from typing import Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from unstall.api.embedding import Embedder, Embedding
from unstall.core.errors import ArgumentError, UnsupportedError
from unstall.protocols.body import MAX_BODY_BYTES, Body, wrong
from unstall.protocols.completions import listed_prompts
from unstall.protocols.errors import HttpError

PATH = "/v1/embeddings"
MAX_INPUTS = 2048  # OpenAI's

_OPENAIS_MODELS = ("text-embedding-ada-002", "text-embedding-3-small", "text-embedding-3-large")
_SEND_TEXT = "Send text: in LangChain, set check_embedding_ctx_length=False."


class EmbeddingsBody(Body):
    refuses_unknown = True
    ignored = ("user",)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {"stream": (False,), "add_special_tokens": (True,)}

    input: list[Any] = Field(default=None, validate_default=True)
    encoding_format: Literal["float", "base64"] = "float"
    # Options of `Model.embed`. The library checks them.
    dimensions: Any = None
    pooling: Any = None
    prompt: Any = None
    prompt_name: Any = None
    normalize: bool | None = None
    truncate: bool = False

    @field_validator("input", mode="plain")
    @classmethod
    def _list_texts(cls, given: Any) -> list[Any]:
        texts = listed_prompts(given)
        if len(texts) > MAX_INPUTS:
            raise wrong(f"has {len(texts):,} texts; the limit is {MAX_INPUTS:,}. Send them in several requests.")
        return texts

    def prepare(self, embedder: Embedder) -> list[Embedding]:
        """At least one. Every refusal comes from here."""
        if self.model in _OPENAIS_MODELS and not all(isinstance(text, str) for text in self.input):
            # Within a large vocabulary they would pass for ours, and give vectors of nonsense.
            raise HttpError(
                400, f"The request has token ids for {self.model}, not for this model. {_SEND_TEXT}", "input"
            )
        if isinstance(self.prompt, str) and len(self.prompt) * len(self.input) > MAX_BODY_BYTES:
            limit = f"{MAX_BODY_BYTES:,} characters"
            raise HttpError(
                400, f"With a copy for each text, prompt is past the limit of {limit}. Send fewer.", "prompt"
            )
        try:
            options = embedder.options(
                self.pooling, self.normalize, self.dimensions, self.prompt, self.prompt_name, self.truncate
            )
            return embedder.prepare(self.input, options)
        except (ArgumentError, UnsupportedError) as error:
            has_foreign_ids = "token id " in str(error) and not any(isinstance(text, str) for text in self.input)
            message = str(error) + (f" Are the ids another tokenizer's? {_SEND_TEXT}" if has_foreign_ids else "")
            raise HttpError(400, message, error.parameter or "input", error.code) from None

    def reply(self, model_name: str, vectors: Iterable[np.ndarray], prompt_tokens: int) -> dict[str, Any]:
        """For `json_parts`."""
        data = (
            {"object": "embedding", "index": index, "embedding": self._encoded(vector)}
            for index, vector in enumerate(vectors)
        )
        usage = {"prompt_tokens": prompt_tokens, "total_tokens": prompt_tokens}
        return {"object": "list", "data": data, "model": model_name, "usage": usage}

    def _encoded(self, vector: np.ndarray) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()

"""A model that is already in memory."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from unstall.core.errors import UnsupportedError
from unstall.families import architecture_of, modernise
from unstall.families.binding import bind, fit, stored_dtype
from unstall.formats.checkpoint import Checkpoint
from unstall.formats.transformers.mxfp4 import stored_encodings
from unstall.formats.transformers.quantised import quantisation_of, quantiser_settings
from unstall.ir.encodings import Encoding, FloatName
from unstall.ir.spec import ModelSpec
from unstall.ir.weights import Source, Weights
from unstall.load_options import ModelName


@dataclass(eq=False)
class MemoryCheckpoint(Checkpoint):
    name: str
    spec: ModelSpec
    stored_dtype: FloatName
    weights: Weights
    config: Mapping[str, Any] = field(default_factory=dict)
    generation: Mapping[str, Any] = field(default_factory=dict)
    longest_context: int = 0
    stored: Mapping[str, Encoding] = field(default_factory=dict)

    @classmethod
    def from_state_dict(
        cls, name: str, config: Mapping[str, Any], tensors: Mapping[str, Source], context: int | None = None
    ) -> "MemoryCheckpoint":
        """`config` and the tensors' names are transformers'. With no tensors, it can be planned but not run."""
        values = modernise(name, config)
        quantisation = quantisation_of(name, quantiser_settings(name, values), {})
        configured = architecture_of(name, values, context)
        architecture = fit(configured, tensors, None)
        weights = bind(name, architecture, tensors, configured.spec.head.tied) if tensors else {}
        dtype = stored_dtype(values, architecture, tensors)
        spec, longest = architecture.spec, architecture.longest_context
        stored = (
            quantisation.expected(architecture)
            if quantisation and not tensors
            else stored_encodings(values, spec, tensors)
        )
        return cls(name, spec, dtype, weights, values, longest_context=longest, stored=stored)

    def open_weights(self) -> Weights:
        return self.weights

    def with_adapter(self, adapter: ModelName | None) -> Checkpoint:
        raise UnsupportedError("A model that was copied from memory takes its adapters from PEFT. Load one there.")

    def reopener(self) -> Callable[[], Checkpoint]:
        raise UnsupportedError("Each rank reads its shard from the model's files. Load it by name, not from memory.")

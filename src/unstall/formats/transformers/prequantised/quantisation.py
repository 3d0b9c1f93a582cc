"""`Quantisation`: all that a checkpoint asks of this package."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unstall.families.binding import is_in_tower, plain_name
from unstall.families.config import Config
from unstall.families.weight_map import Architecture
from unstall.files.lora import Lora
from unstall.formats.transformers.prequantised.declared import Declared, read_declared
from unstall.formats.transformers.prequantised.expected import expected_weights
from unstall.formats.transformers.prequantised.joining import join_modules
from unstall.formats.transformers.prequantised.keeping import Kept, kept_encodings
from unstall.ir.encodings import Blocks
from unstall.ir.spec import ModelSpec
from unstall.ir.weights import Source, Weights


class Quantisation:
    def __init__(self, name: str, settings: Mapping[str, Any]) -> None:
        """`settings` are the quantiser's. They are empty where only the tensors show that there was one."""
        self._name, self._declared = name, Declared()
        if settings:
            config = Config(name, settings, prefix="quantization_config.")
            self._declared = read_declared(str(settings["quant_method"]), config)

    def expected(self, architecture: Architecture, lora: Lora | None = None) -> Mapping[str, Blocks]:
        """As in `Checkpoint.stored`, from the config alone."""
        adapted = {plain_name(architecture, module) for module in lora.updates} if lora else set()
        return self.kept(architecture.spec, expected_weights(architecture, self._declared.rules, adapted)).stored

    def join(self, architecture: Architecture, tensors: Mapping[str, Source]) -> tuple[Architecture, dict[str, Source]]:
        """The tensors as `bind` takes them. A tower is left out, as its format and its shards are of no concern."""
        wanted = {key: tensor for key, tensor in tensors.items() if not is_in_tower(architecture, key)}
        joined = join_modules(self._name, wanted, self._declared)
        idle = {plain_name(architecture, module) for module in joined.idle_biases}
        return replace(architecture, unused=architecture.unused | idle), joined.sources

    def kept(self, spec: ModelSpec, weights: Weights) -> Kept:
        return kept_encodings(spec, weights)

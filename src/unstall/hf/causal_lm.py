"""The model object that scripts and transformers' `pipeline` hold."""

import math
import sys
from dataclasses import replace
from functools import cache
from typing import Any, get_args

import torch
from transformers import GenerationConfig, GenerationMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from unstall.backends.devices import allowed_devices
from unstall.core.errors import ArgumentError, warn
from unstall.formats.checkpoint import Checkpoint
from unstall.hf.adapters import AdapterMethods, Adapters
from unstall.hf.forward import forward
from unstall.hf.generating import generate
from unstall.hf.keywords import BITSANDBYTES_FLAGS, device_name, usable_device
from unstall.hf.pretrained import Pretrained, read_pretrained
from unstall.hf.rejections import rejection, unsupported
from unstall.hf.runner import Runner
from unstall.ir.encodings import FloatName, Quantize
from unstall.load_options import LoadOptions
from unstall.model import Model
from unstall.passes.lower import weight_shapes
from unstall.placement.report import Placement

_NO_MODULES = (
    "unstall holds packed weights and no modules, so it has only what generating and scoring need. For the rest, "
    "load the model with transformers and pass it to unstall.hf.accelerate, which keeps every member."
)
# Where transformers' families keep the modules that compute the logits.
_TRANSFORMERS_MODULES = ("model", "transformer", "gpt_neox", "lm_head", "embed_out")


class CausalLM(AdapterMethods, torch.nn.Module):
    """A module, so that scripts can wrap and move it, but its weights are unstall's and it cannot be trained."""

    main_input_name = "input_ids"
    input_modalities = output_modalities = ("text",)
    compute_transition_scores = GenerationMixin.compute_transition_scores
    # Older pipelines merge their defaults with the model's by this.
    _prepare_generation_config = GenerationMixin._prepare_generation_config

    def __init__(self, pretrained: Pretrained) -> None:
        if not isinstance(pretrained, Pretrained):
            raise unsupported("building a model from a config", "Load a checkpoint with from_pretrained.")
        super().__init__()
        self.training = False
        self.name_or_path = pretrained.name
        self.config = pretrained.config
        self.generation_config: GenerationConfig = pretrained.generation_config
        self._pretrained = pretrained
        self._adapters = Adapters()
        if pretrained.adapter_name is not None:
            self._adapters = Adapters({pretrained.adapter_name: pretrained.checkpoint}, pretrained.adapter_name)
        self._start(pretrained.checkpoint, pretrained.options)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **keywords: Any) -> "CausalLM":
        """Takes transformers' keywords and those of `unstall.load`. No code of the checkpoint's is run."""
        pretrained = read_pretrained(pretrained_model_name_or_path, keywords)
        family = pretrained.checkpoint.config["model_type"]
        return (class_named(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family, "")) or CausalLM)(pretrained)

    @torch.compiler.disable
    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        asked = {name: getattr(self.config, name) for name in ("output_attentions", "output_hidden_states")}
        # Many fine-tunes' configs keep this from their training, so it is no reason to refuse the call.
        if getattr(self.config, "output_router_logits", False) and "output_router_logits" not in keywords:
            warn(
                "The config sets output_router_logits, but unstall gives no router logits and adds no auxiliary loss. "
                "Set model.config.output_router_logits = False, or use transformers for this call."
            )
        runner = self._runner
        runner.take_the_cores()
        output = forward(runner.runtime, *arguments, **{**asked, **keywords})
        runner.leave_the_cores()
        return output

    def generate(self, *arguments: Any, **keywords: Any) -> Any:
        """As transformers' `generate`. Any number of threads may call it at once, and they share steps."""
        return generate(self, lambda: self._runner, *arguments, **keywords)

    @classmethod
    def can_generate(cls) -> bool:
        return True

    @property
    def unstall_model(self) -> Model:
        """The model inside, with its `placement` and `close`."""
        return self._runner.model

    @property
    def device(self) -> torch.device:
        return self._runner.device

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights, or for quantised ones, what was asked for or stored."""
        held = {part.encoding for part in self.unstall_model.placement.parts}
        if len(held) == 1 and held <= set(get_args(FloatName)):
            return getattr(torch, held.pop())
        return getattr(torch, self._runner.options.dtype or self._runner.checkpoint.stored_dtype)

    @property
    def is_loaded_in_8bit(self) -> bool:
        return self._is_loaded_in("int8")

    @property
    def is_loaded_in_4bit(self) -> bool:
        return self._is_loaded_in("int4")

    def _is_loaded_in(self, width: Quantize) -> bool:
        """As asked for, or as bitsandbytes saved it."""
        saved = self._runner.checkpoint.config.get("quantization_config") or {}
        return self._runner.options.quantize == width or bool(saved.get(BITSANDBYTES_FLAGS[width]))

    def get_memory_footprint(self, return_buffers: bool = True) -> int:
        return self.unstall_model.placement.weight_bytes

    def num_parameters(self, only_trainable: bool = False) -> int:
        return 0 if only_trainable else sum(map(math.prod, weight_shapes(self._runner.checkpoint.spec).values()))

    def to(self, *arguments: Any, **keywords: Any) -> "CausalLM":
        """A change of device or dtype loads the weights again."""
        device, dtype = keywords.get("device"), keywords.get("dtype")
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                device, dtype = argument.device, argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif not isinstance(argument, bool):  # non_blocking
                device = argument
        options = self._runner.options
        changes: dict[str, Any] = {}
        name = str(self.device) if device is None else usable_device(device_name(device))
        if name not in (str(self.device), self.device.type):
            changes |= {"device": name, "backend": "auto", "threads": None}
        if dtype is not None:
            wanted = LoadOptions.checked(dtype=dtype).dtype
            # float32 weights alone are not yet the parity mode.
            if wanted != options.dtype and (dtype != self.dtype or wanted == "float32" or changes):
                changes["dtype"] = wanted
        if changes:
            self._restart(self._runner.checkpoint, replace(options, **changes))
        return self

    def cuda(self, device: Any = None) -> "CausalLM":
        return self.to("cuda" if device is None else device)

    def cpu(self) -> "CausalLM":
        return self.to("cpu")

    def half(self) -> "CausalLM":
        return self.to(torch.float16)

    def bfloat16(self) -> "CausalLM":
        return self.to(torch.bfloat16)

    def float(self) -> "CausalLM":
        return self.to(torch.float32)

    def double(self) -> "CausalLM":
        return self.to(torch.float64)

    def train(self, mode: bool = True) -> "CausalLM":
        if mode:
            raise unsupported("training", "Train with transformers, and load the result here.")
        return self

    @property
    def peft_config(self) -> None:
        """PEFT asks for this before it wraps a model, and would go on to blame the adapter's `target_modules`."""
        if sys._getframe(1).f_globals.get("__name__", "").startswith("peft."):
            raise unsupported("PEFT's own wrappers", "To load an adapter, import PeftModel from unstall.hf.")
        raise AttributeError("peft_config")

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        raise unsupported("state_dict", "Read the weights from the checkpoint, or with transformers.")

    def load_state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        raise unsupported("load_state_dict", "Load the weights with transformers, and call unstall.hf.accelerate.")

    def tie_weights(self) -> None:
        """Scripts written for `accelerate` call this. The weights are already tied wherever the config says so."""

    def save_pretrained(self, *arguments: Any, **keywords: Any) -> None:
        raise unsupported("save_pretrained", "The checkpoint is unchanged, so load it again where it is needed.")

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *arguments: Any, **keywords: Any) -> None:
        if new_num_tokens not in (None, self._runner.checkpoint.spec.vocabulary):
            raise unsupported("resize_token_embeddings", "Padding needs no row: ids under a zero mask are never read.")

    def extra_repr(self) -> str:
        return f"{self.name_or_path!r}\n{self.unstall_model.placement}"

    def get_submodule(self, target: str) -> torch.nn.Module:
        if target:
            getattr(self, target.partition(".")[0])  # for its message
        return super().get_submodule(target)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError as error:
            if name.startswith("_"):
                raise
            raise rejection(AttributeError, f"{error}. {_NO_MODULES}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _TRANSFORMERS_MODULES and isinstance(value, torch.nn.Module):
            raise unsupported(f"setting {name} to a module, which would never run", _NO_MODULES)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise ArgumentError("A model cannot be pickled or copied. Share it among threads, or load it in each process.")

    def _with_adapter(self, source: Any) -> Checkpoint:
        return self._pretrained.checkpoint.with_adapter(source)

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        self._restart(checkpoint, self._runner.options)
        self.config.vocab_size = checkpoint.spec.vocabulary

    def _start(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self._runner = Runner(checkpoint, options)
        # Scripts ask `next(model.parameters())` for the device and the dtype.
        self.marker = torch.nn.Parameter(torch.empty(0, device=self.device, dtype=self.dtype), requires_grad=False)
        # Only where transformers has one, since its pipeline refuses `device=` for a model that does.
        if self._pretrained.mapped:
            self.hf_device_map = _device_map(self.unstall_model.placement)

    def _restart(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        """The old weights go first, as two copies may not fit. They come back if the new ones do not load."""
        allowed_devices(options)  # refuses a wrong device while the old weights are still here
        old = self._runner
        old.model.close()
        try:
            self._start(checkpoint, options)
        except BaseException:
            self._start(old.checkpoint, old.options)
            raise


class AutoModelForCausalLM:
    from_pretrained = CausalLM.from_pretrained

    @classmethod
    def from_config(cls, *arguments: Any, **keywords: Any) -> None:
        raise unsupported("from_config", "Load a checkpoint with from_pretrained.")


def class_named(name: str) -> type[CausalLM] | None:
    """For any of transformers' family classes, in any letter case. Each loads whatever the checkpoint holds."""
    known = {one.lower(): one for one in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values() if isinstance(one, str)}
    return _subclass(known[name.lower()]) if name.lower() in known else None


@cache
def _subclass(name: str) -> type[CausalLM]:
    """transformers' pipeline knows a model by the name of its class."""
    return type(name, (CausalLM,), {"__module__": "unstall.hf"})


def _device_map(placement: Placement) -> dict[str, int | str]:
    """A layer that several devices share goes by the last of them, which is a GPU."""
    places: dict[str, int | str] = {
        part.name: "cpu" if part.device == "cpu" else torch.device(part.device).index for part in placement.parts
    }
    return places if len(set(places.values())) > 1 else {"": places["embedding"]}

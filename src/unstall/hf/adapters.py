"""Named LoRA adapters, as PEFT and transformers offer them. One at a time is merged into the weights."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import field, replace
from typing import Any, TypeVar

from unstall.core.errors import ArgumentError, warn
from unstall.core.frozen import frozen
from unstall.formats.checkpoint import Checkpoint
from unstall.hf.keywords import take
from unstall.hf.rejections import unsupported

DEFAULT_NAME = "default"
# A merged adapter has no device or type of its own.
_LIKE_THE_BASE_MODEL = (
    "dtype",
    "torch_dtype",
    "device_map",
    "torch_device",
    "offload_folder",
    "low_cpu_mem_usage",
    "autocast_adapter_dtype",
)

Self = TypeVar("Self", bound="AdapterMethods")


@frozen
class Adapters:
    loaded: Mapping[str, Checkpoint] = field(default_factory=dict)  # the model with each merged in, by its name
    active: str | None = None
    enabled: bool = True
    as_peft: bool = False  # the script takes the model for a PeftModel, whose methods differ from transformers'
    permanent: Checkpoint | None = None  # what `merge_and_unload` has made the base model

    @property
    def checkpoint(self) -> Checkpoint | None:
        """The checkpoint that must run. None stands for the one with no adapter."""
        return self.loaded[self.active] if self.enabled and self.active is not None else self.permanent


class AdapterMethods:
    """The part of `CausalLM` that scripts written for PEFT call."""

    _adapters: Adapters

    def _with_adapter(self, source: Any) -> Checkpoint:
        """The base model with the adapter of this hub name or folder merged in, or with None, alone."""
        raise NotImplementedError

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def load_adapter(self, peft_model_id: Any = None, adapter_name: str | None = None, **keywords: Any) -> None:
        """It becomes the active one, except on a `PeftModel`. It replaces any earlier one of its name."""
        source = keywords.pop("model_id", peft_model_id)  # PEFT's name for it
        adapters = self._with_added(source, adapter_name or DEFAULT_NAME, keywords)
        self._adopt(
            replace(adapters, active=self._adapters.active or adapters.active) if adapters.as_peft else adapters
        )

    def set_adapter(self, adapter_name: str | list[str], inference_mode: bool = True) -> None:
        names = adapter_name if isinstance(adapter_name, list) else [adapter_name]
        if len(names) != 1:
            raise unsupported(
                "several active adapters", "Combine them with PEFT's add_weighted_adapter, and save that."
            )
        self._switch(replace(self._adapters, active=self._known(names[0])))

    def delete_adapter(self, adapter_name: str | list[str]) -> None:
        """If it was the active one, the first of the others takes its place."""
        deleted = set(map(self._known, adapter_name if isinstance(adapter_name, list) else [adapter_name]))
        loaded = {name: checkpoint for name, checkpoint in self._adapters.loaded.items() if name not in deleted}
        active = self._adapters.active if self._adapters.active in loaded else next(iter(loaded), None)
        self._switch(replace(self._adapters, loaded=loaded, active=active))

    def disable_adapters(self) -> None:
        self._known(self._adapters.active)
        self._switch(replace(self._adapters, enabled=False))

    def enable_adapters(self) -> None:
        self._known(self._adapters.active)
        self._switch(replace(self._adapters, enabled=True))

    @contextmanager
    def disable_adapter(self) -> Iterator[None]:
        """Inside the block, the base model runs."""
        enabled = self._adapters.enabled
        self.disable_adapters()
        try:
            yield
        finally:
            self._adopt(replace(self._adapters, enabled=enabled))

    def merge_and_unload(self: Self, *arguments: Any, adapter_names: Any = None, **keywords: Any) -> Self:
        """The active adapter is always merged, so this only forgets the others."""
        if adapter_names is not None:
            self.set_adapter(adapter_names)
        self._adopt(Adapters(permanent=replace(self._adapters, enabled=True).checkpoint))
        return self

    def unload(self: Self) -> Self:
        self._switch(Adapters(permanent=self._adapters.permanent))
        return self

    @property
    def active_adapter(self) -> str | None:
        return self._adapters.active

    @property
    def active_adapters(self) -> Any:
        """A list on a `PeftModel`, and a method on transformers' models."""
        names = [] if self._adapters.active is None else [self._adapters.active]
        return names if self._adapters.as_peft else lambda: names

    def _with_added(self, source: Any, name: str, keywords: dict[str, Any]) -> Adapters:
        take(keywords, _LIKE_THE_BASE_MODEL)
        for keyword, value in keywords.items():
            if value:
                raise unsupported(
                    f"{keyword} for an adapter", "Leave it out, and name a folder that holds the adapter."
                )
        if source is None:
            raise ArgumentError("Name the adapter's folder or hub repository.")
        if self._adapters.permanent is not None:
            raise unsupported(
                "an adapter on top of one that merge_and_unload has merged",
                "Merge the first with PEFT and save the result, or to use one at a time, leave out merge_and_unload.",
            )
        return replace(self._adapters, loaded={**self._adapters.loaded, name: self._with_adapter(source)}, active=name)

    def _known(self, name: Any) -> str:
        if not self._adapters.loaded:
            raise ArgumentError("The model has no adapter. Load one with load_adapter or PeftModel.from_pretrained.")
        if not isinstance(name, str) or name not in self._adapters.loaded:
            raise ArgumentError(f"There is no adapter {name!r}. The model has {list(self._adapters.loaded)}.")
        return name

    def _switch(self, adapters: Adapters) -> None:
        if adapters.checkpoint is not self._adapters.checkpoint:
            warn(
                "An adapter is merged into the weights, so each switch loads them again. To switch often, load one "
                "model for each adapter."
            )
        self._adopt(adapters)

    def _adopt(self, adapters: Adapters) -> None:
        """If the weights do not load, the old ones and their adapters stay."""
        if adapters.checkpoint is not self._adapters.checkpoint:
            self._load_weights(adapters.checkpoint or self._with_adapter(None))
        self._adapters = adapters


class PeftModel:
    @classmethod
    def from_pretrained(cls, model: Any, model_id: Any, adapter_name: str = DEFAULT_NAME, **keywords: Any) -> Any:
        """Merges the LoRA into a model from `unstall.hf`, and returns that model. Any other model is left to PEFT."""
        if not isinstance(model, AdapterMethods):
            import peft

            return peft.PeftModel.from_pretrained(model, model_id, adapter_name, **keywords)
        model._adopt(replace(model._with_added(model_id, adapter_name, keywords), as_peft=True))
        return model

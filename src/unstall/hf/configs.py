"""transformers' config objects, from old checkpoints too."""

from collections.abc import Mapping
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError

from unstall.formats.opening import read_config
from unstall.hf.keywords import WITHOUT_EFFECT, take, take_hub, take_source
from unstall.hf.versions import PreTrainedConfig, config_keywords, rope_parameters_of


class AutoConfig:
    for_model = transformers.AutoConfig.for_model

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **keywords: Any) -> Any:
        """Old keys come back under today's names. Other keywords overrule the file, where the config has them."""
        source, hub = take_source(pretrained_model_name_or_path, keywords), take_hub(keywords)
        take(keywords, WITHOUT_EFFECT)
        wants_unused = keywords.pop("return_unused_kwargs", False)
        values = read_config(source, hub=hub)
        config = make_config({**values, **take_overrides(keywords, values)}, str(source))
        return (config, keywords) if wants_unused else config


def make_config(values: Mapping[str, Any], name: str) -> Any:
    values = config_keywords(values)
    settings = {key: value for key, value in values.items() if key != "model_type"}
    if values.get("model_type") == "mpt":
        from unstall.hf.mpt_config import AttentionOptions

        settings["attn_config"] = AttentionOptions()
        if isinstance(options := values.get("attn_config"), Mapping):
            vars(settings["attn_config"]).update(options)  # past transformers' checks, which know too few attn_types
    try:
        config = transformers.AutoConfig.for_model(values.get("model_type"), **settings)
    except (ValueError, StrictDataclassError):  # a family that it lacks, or a type that only it is strict about
        config = PreTrainedConfig(**values)
    config.name_or_path = name
    return config


def take_overrides(keywords: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Remove and return the keywords that name a setting of this config."""
    config = make_config(values, "")
    overrides = take(keywords, tuple(name for name in keywords if name in values or hasattr(config, name)))
    overrides = {config.attribute_map.get(name, name): value for name, value in overrides.items()}
    if scaling := take(overrides, ("rope_parameters", "rope_scaling")):
        overrides |= with_scaling({**values, **overrides}, scaling.popitem()[1])
    return overrides


def with_scaling(values: Mapping[str, Any], scaling: Any) -> dict[str, Any]:
    """The keys that give this config another rotary scaling. transformers 5 keeps the base in the same dict."""
    own = rope_parameters_of(make_config(values, ""))
    if "rope_theta" not in own or not isinstance(scaling, Mapping | None):  # no rotation, or one for each kind of layer
        return {"rope_scaling": scaling}
    kept = {key: own[key] for key in ("rope_theta", "partial_rotary_factor") if key in own}
    given = {key: value for key, value in (scaling or {}).items() if value is not None}
    return {"rope_scaling": None, "rope_parameters": kept | given}

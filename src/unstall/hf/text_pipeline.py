"""transformers' text-generation pipeline, around a model that unstall has loaded."""

import os
from typing import Any

import transformers

from unstall.core.errors import ArgumentError, warn
from unstall.hf.causal_lm import CausalLM
from unstall.hf.keywords import DESCRIBING, HUB, RUNNING, take, take_hub
from unstall.hf.rejections import rejection
from unstall.hf.tokenizing import AutoTokenizer, template_text
from unstall.text.messages import refuse_media

_TASK = "text-generation"
_LOADING = (*RUNNING, *DESCRIBING, "config", "device", "device_map", "dtype", "torch_dtype")


class TextGenerationPipeline(transformers.TextGenerationPipeline):
    def preprocess(self, prompt_text: Any, *arguments: Any, **keywords: Any) -> Any:
        """A multimodal model's template would put a placeholder where the image belongs, and go on without it."""
        for index, message in enumerate(getattr(prompt_text, "messages", ())):
            refuse_media(f"messages[{index}]", message)
        return super().preprocess(prompt_text, *arguments, **keywords)


def pipeline(
    task: str | None = None, model: Any = None, config: Any = None, tokenizer: Any = None, **keywords: Any
) -> Any:
    """As transformers' `pipeline`. Also takes `unstall.load`'s keywords. Other tasks are left to transformers."""
    named = isinstance(model, str | os.PathLike)
    if task not in (None, _TASK) or not (model is None or named or isinstance(model, CausalLM)):
        if not hasattr(model, "unstall_model"):
            cure = " Pass the model through unstall.hf.accelerate first." if task in (None, _TASK) else ""
            warn(f"This {task or _TASK} pipeline runs on transformers, at its speed.{cure}")
        return transformers.pipeline(task, model, config, tokenizer, **keywords)
    if model is None:
        raise rejection(RuntimeError, "pipeline needs model=: a hub name, a folder or a loaded model.")
    take(keywords, ("trust_remote_code", "use_fast", "framework", "code_revision"))
    loading = {**(keywords.pop("model_kwargs", None) or {}), **take(keywords, (*_LOADING, *HUB, "use_auth_token"))}
    hub = take_hub(loading)
    template = loading.get("chat_template")
    if named:
        model = CausalLM.from_pretrained(model, **({"config": config} if config else {}), **loading, **hub)
    elif idle := [name for name in (*RUNNING, "adapter") if name in loading]:
        raise ArgumentError(
            f"The model is already loaded, so {' and '.join(idle)} would do nothing. Load it with that."
        )
    elif loading.get("device") is not None:
        model.to(loading["device"])
    if tokenizer is None or isinstance(tokenizer, str | os.PathLike):
        source = tokenizer or loading.get("tokenizer") or model.name_or_path
        own = hub if tokenizer is None else {name: hub[name] for name in hub.keys() - {"revision", "subfolder"}}
        tokenizer = AutoTokenizer.from_pretrained(source, padding_side="left", **own)
    if template is not None:
        tokenizer.chat_template = template_text(template)
    if isinstance(keywords.get("assistant_model"), str | os.PathLike):
        keywords["assistant_model"] = CausalLM.from_pretrained(keywords["assistant_model"], device=model.device)
    # h2oai's own pipeline code takes this. Loading has said that such code is not run.
    if keywords.pop("prompt_type", None):
        warn(
            "prompt_type has no effect. Write prompts in the model's format, or pass chat_template= and send messages."
        )
    device = None if hasattr(model, "hf_device_map") else model.device
    keywords["pipeline_class"] = keywords.get("pipeline_class") or TextGenerationPipeline
    return transformers.pipeline(_TASK, model, tokenizer=tokenizer, device=device, **keywords)

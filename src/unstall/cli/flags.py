"""The flags that commands share: `load`'s keywords and `generate`'s options."""

import functools
import inspect
import json
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from typing import Annotated, Any

from typer import Argument, Option

import unstall
from unstall.core.errors import ArgumentError
from unstall.core.frozen import frozen

JsonFlag = Annotated[bool, Option("--json", help="Print the result as JSON.")]
_SOURCES = "A hub name, a folder, a GGUF file or owner/repository:Q4_K_M."
_KV_CACHE_FLAGS = ("--kv-cache", "--kv-cache-dtype", "--cache-type-k", "--cache-type-v", "-ctk", "-ctv")


def _loading(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Loading", show_default=False)


def _generating(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Generating", show_default=False)


@frozen
class LoadFlags:
    source: Annotated[str | None, Argument(metavar="MODEL", help=_SOURCES, show_default=False)] = None
    model: Annotated[str | None, _loading("Another way to give MODEL.", "--model", "-m")] = None
    quantize: Annotated[str | None, _loading("int8, int4 or lossless.", "--quantize", "-q")] = None
    dtype: Annotated[str | None, _loading("auto, float32, bfloat16 or float16.")] = None
    device: Annotated[str | None, _loading("auto, cpu, cuda or cuda:N.")] = None
    backend: Annotated[str | None, _loading("auto, native or torch.")] = None
    threads: Annotated[int | None, _loading("By default, the usable physical cores.", "--threads", "-t")] = None
    context: Annotated[int | None, _loading("The most tokens in a sequence; 0: the model's.", "--context", "-c")] = None
    cache_tokens: Annotated[int | None, _loading("The KV cache's size.")] = None
    kv_cache: Annotated[list[str] | None, _loading("auto or int8, for both keys and values.", *_KV_CACHE_FLAGS)] = None
    state_slots: Annotated[int | None, _loading("How many recurrent states a hybrid model holds.")] = None
    prefix_cache: Annotated[bool, _loading("Reuse what earlier prompts computed.")] = True
    draft: Annotated[str | None, _loading("auto, lookup, mtp, none or a small model.")] = None
    vram_budget: Annotated[str | None, _loading("The most to take on each GPU: GiB, or as in 4500M.")] = None
    n_cpu_moe: Annotated[int | None, _loading("Keep the first N layers' experts in RAM.", "--n-cpu-moe", "-ncmoe")] = (
        None
    )
    cpu_moe: Annotated[bool, _loading("Keep all experts in RAM.", "--cpu-moe", "-cmoe")] = False
    tensor_parallel: Annotated[int | None, _loading("Shard every layer over this many GPUs.")] = None
    adapter: Annotated[str | None, _loading("A LoRA to merge.")] = None
    tokenizer: Annotated[str | None, _loading("Take the tokenizer from here.")] = None
    chat_template: Annotated[str | None, _loading("A Jinja template, or its file.")] = None
    revision: Annotated[str | None, _loading("A branch, tag or commit on the hub.")] = None
    activation: Annotated[str | None, _loading("relu, for the GGUF file of a ReLU model.")] = None

    @property
    def name(self) -> str:
        if bool(self.source) == bool(self.model):
            raise ArgumentError("Name one model, as in: unstall run HuggingFaceTB/SmolLM2-135M-Instruct -p Hello")
        return str(self.source or self.model)

    @property
    def cache_type(self) -> str | None:
        """llama.cpp's users give it twice: for keys, and for values."""
        from unstall.load_options import kv_cache_named

        types = {kv_cache_named("--kv-cache", given) for given in self.kv_cache or ()}
        if len(types) > 1:
            raise ArgumentError("Keys and values have one type here. Give --kv-cache int8, or --kv-cache auto.")
        return types.pop() if types else None

    def load(self) -> "unstall.Model":
        keywords: dict[str, Any] = asdict(self) | {"source": self.name, "model": None, "context": self.context or None}
        keywords["kv_cache"] = self.cache_type
        return unstall.load(**{name: value for name, value in keywords.items() if value is not None})


@frozen
class GenerateFlags:
    max_new_tokens: Annotated[int | None, _generating("-1: no limit.", "--max-new-tokens", "-n")] = None
    min_new_tokens: Annotated[int | None, _generating("Do not end before this many.")] = None
    temperature: Annotated[float | None, _generating("0 is greedy.", "--temperature", "--temp")] = None
    top_k: Annotated[int | None, _generating("Draw from the likeliest k.")] = None
    top_p: Annotated[float | None, _generating("Draw from the likeliest that hold this share.")] = None
    min_p: Annotated[float | None, _generating("Drop tokens under this share of the likeliest.")] = None
    typical_p: Annotated[float | None, _generating("Draw from the most typical that hold this share.")] = None
    repetition_penalty: Annotated[
        float | None, _generating("1 is none. Also --repeat-penalty.", "--repetition-penalty", "--repeat-penalty")
    ] = None
    frequency_penalty: Annotated[float | None, _generating("For each time a token has come.")] = None
    presence_penalty: Annotated[float | None, _generating("For a token that has come.")] = None
    logit_bias: Annotated[str | None, _generating('JSON, as in {"50256": -100}.')] = None
    stop: Annotated[list[str] | None, _generating("End at this text. May be repeated.")] = None
    seed: Annotated[int | None, _generating("Makes sampling repeatable.", "--seed", "-s")] = None
    logprobs: Annotated[int | None, _generating("With --json, report this many likeliest tokens.")] = None
    ignore_eos: Annotated[bool, _generating("Go on past an end token.", "--ignore-eos")] = False
    json_schema: Annotated[str | None, _generating("Write JSON that fits this schema, given as text.")] = None
    chat_template_kwargs: Annotated[str | None, _generating('JSON, as in {"enable_thinking": false}.')] = None

    def options(self) -> dict[str, Any]:
        """Checked as far as they can be with no model, so that a slip does not cost a download."""
        from unstall.api.options import resolve_options

        options = asdict(self)
        for name in ("logit_bias", "chat_template_kwargs"):
            options[name] = options[name] and _parse_json(name, options[name])
        if self.max_new_tokens == -1:
            options["max_new_tokens"] = None
        resolve_options(options | {"logit_bias": None}, defaults={"temperature": 1.0}, vocabulary=0)
        return options


def _parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"--{name.replace('_', '-')} takes JSON, and this is not: {error}") from None


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass of flags as one parameter, which Typer itself cannot."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation for name, parameter in parameters.items() if is_dataclass(parameter.annotation)
    }
    flags = [parameter for name, parameter in parameters.items() if name not in groups]
    flags += [flag for group in groups.values() for flag in inspect.signature(group).parameters.values()]

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{flag: values.pop(flag) for flag in inspect.signature(group).parameters})
        command(**values)

    flat.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    flat.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return flat

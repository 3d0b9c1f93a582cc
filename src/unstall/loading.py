"""`load`: checks its keywords, then wires a checkpoint, a back end and the engine together."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, get_args

from unstall.backends.cards import choose_device
from unstall.core import checks
from unstall.core.backend import MAX_THREADS, Backend, BackendSettings
from unstall.core.encoding import FloatName, Quantize
from unstall.core.errors import ArgumentError, UnstallError, warn
from unstall.core.options import checkpoint_defaults
from unstall.core.spec import Alibi
from unstall.description import Description, describe
from unstall.engine.client import Client
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.engine import Engine
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.prompts import Prompter
from unstall.engine.speculation import Drafter, Speculation
from unstall.model import Model, parts_of
from unstall.quant.calibration import calibration_ids

Source = str | os.PathLike[str]

MAX_TOKENS = 10**15  # far past any memory, and small enough to work out how far
# On a CPU, remembered pages are memory that would otherwise never be touched.
RETAINED_TOKENS = 16384

_DTYPE_SPELLINGS = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "half": "float16"}


def load(
    source: Source,
    *,
    quantize: str | None = None,
    dtype: Any = "auto",
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    prefix_cache: bool = True,
    draft: Source | None = "auto",
    adapter: Source | None = None,
    tokenizer: Source | None = None,
    chat_template: Source | None = None,
    revision: str | None = None,
    activation: str | None = None,
    **unknown: Any,
) -> Model:
    """Load a model from a hub name, a folder, a GGUF file or "owner/repository:Q4_K_M".

    Args:
        quantize: "int8" or "int4". None keeps the checkpoint's precision.
        dtype: "float32" (weights, arithmetic and KV cache: the parity mode), "bfloat16" or "float16".
        device: "cpu", "cuda" or "cuda:N". "auto" takes a card when there is one.
        backend: "native" (C++ on the CPU) or "torch" (PyTorch on `device`).
        threads: by default, the physical cores that this process may use.
        context: the most tokens in one sequence. By default the model's, as far as the KV cache allows.
        cache_tokens: the KV cache's size. By default a bounded share of the memory that the weights leave.
        prefix_cache: reuse what earlier prompts have computed.
        draft: "lookup", None, or a small model with the same vocabulary. It changes the speed, never the text.
            "auto" is "lookup" on the native back end and None on the other.
        adapter: a LoRA to merge into the weights.
        tokenizer: where to take the tokenizer from, in place of the checkpoint's.
        chat_template: a Jinja template, or its file, in place of the checkpoint's.
        revision: a branch, tag or commit on the hub.
        activation: "relu" for the GGUF file of a ReLU model, as such files do not name their activation.
    """
    checks.known_names("keyword", unknown, list(load.__kwdefaults__ or ()))
    keywords = check_keywords(quantize, dtype, device, backend, threads, context, cache_tokens, prefix_cache, draft)
    description = describe(
        source,
        context=keywords.context,
        revision=revision,
        tokenizer=tokenizer,
        chat_template=chat_template,
        adapter=adapter,
        activation=activation,
    )
    return _assemble(description, keywords)


def start(description: Description, **keywords: Any) -> Model:
    """`load`, for a model that is already described."""
    return _assemble(description, check_keywords(**keywords))


def open_draft(model: Model, draft: Source | Description, **keywords: Any) -> Speculation:
    """For `Engine.speculate`, on a model that was started with these keywords. It takes what memory that left."""
    target, client = parts_of(model)
    checked = check_keywords(**keywords, draft=draft)
    small = _describe_draft(checked.draft, target)
    if small is None:
        return Speculation(LookupDrafter())
    like = replace(_settings(target, checked), context=client.prompter.context)
    beside = {"beside": client.engine.loop.backend} if checked.backend == "native" else {}
    return Speculation(_open_draft(_backend_module(checked.backend), small, target, checked, like, **beside)[1])


@dataclass(frozen=True)
class Keywords:
    """Those of `load` that say how to run a model: checked, and with every "auto" settled that can be."""

    quantize: Quantize | None
    dtype: FloatName | None
    device: str
    backend: str
    threads: int | None
    context: int | None
    cache_tokens: int | None
    prefix_cache: bool
    draft: Source | Description | None


def check_keywords(
    quantize: Any = None,
    dtype: Any = "auto",
    device: Any = "auto",
    backend: Any = "auto",
    threads: Any = None,
    context: Any = None,
    cache_tokens: Any = None,
    prefix_cache: Any = True,
    draft: Any = "auto",
) -> Keywords:
    quantize = checks.choice("quantize", "none" if quantize is None else quantize, ("none", *get_args(Quantize)))
    dtype = str("auto" if dtype is None else dtype).strip().lower().removeprefix("torch.")
    dtype = checks.choice("dtype", _DTYPE_SPELLINGS.get(dtype, dtype), ("auto", *get_args(FloatName)))
    backend = checks.choice("backend", "auto" if backend is None else backend, ("auto", "native", "torch"))
    device = str("auto" if device is None else device).strip().lower()
    if backend == "native" and device.startswith("cuda"):
        raise ArgumentError("backend='native' runs on the CPU. For a card, leave out backend.")
    device = choose_device("cpu" if backend == "native" and device == "auto" else device)
    if backend == "auto":
        backend = "native" if device == "cpu" else "torch"
    if not isinstance(draft, str | os.PathLike | Description | None):
        raise checks.refuse("draft", draft, "'auto', 'lookup', None, or a small model's hub name or folder")
    if isinstance(draft, str):
        words = {"auto": "lookup" if backend == "native" else None, "lookup": "lookup", "none": None}
        draft = words.get(draft.strip().lower(), draft)
    return Keywords(
        None if quantize == "none" else quantize,
        None if dtype == "auto" else dtype,
        device,
        backend,
        None if threads is None else checks.whole_number("threads", threads, 1, MAX_THREADS),
        None if context is None else checks.whole_number("context", context, 2, MAX_TOKENS),
        None if cache_tokens is None else checks.whole_number("cache_tokens", cache_tokens, 2, MAX_TOKENS),
        checks.flag("prefix_cache", prefix_cache),
        draft,
    )


def _assemble(description: Description, keywords: Keywords) -> Model:
    module = _backend_module(keywords.backend)
    small = _describe_draft(keywords.draft, description)
    description, settings = _download(module, description, _settings(description, keywords))
    with ExitStack() as unless_loaded:
        # The small model comes first, so that the KV cache's share is taken from what both models leave.
        drafter: Drafter | None = LookupDrafter() if keywords.draft == "lookup" else None
        beside = {}
        if small is not None:
            small_backend, drafter = _open_draft(module, small, description, keywords, settings)
            unless_loaded.callback(small_backend.close)
            beside = {"beside": small_backend} if keywords.backend == "native" else {}
        backend = _open_backend(module, description, settings, **beside)
        unless_loaded.callback(backend.close)
        prompter = _prompter(description, keywords, settings.context, backend)
        loop = Loop(
            backend, _retained_tokens(backend, keywords, prompter.context), Speculation(drafter) if drafter else None
        )
        unless_loaded.pop_all()
    return Model(description, Client(Engine(loop, keywords.backend == "native"), prompter), backend.placement)


def _backend_module(name: str) -> ModuleType:
    if name == "torch" and find_spec("torch") is None:
        raise UnstallError("backend='torch' needs PyTorch. In unstall's folder, run: pip install '.[cuda]'")
    return import_module(f"unstall.backends.{name}")


def _download(
    module: ModuleType, description: Description, settings: BackendSettings
) -> tuple[Description, BackendSettings]:
    """The fit is checked from the config alone first, and again with what the weights have settled."""
    module.check_fit(description.spec, settings)
    if description.download is None:
        return description, settings
    description = description.download()
    return _download(module, description, replace(settings, stored_dtype=description.stored_dtype))


def _open_backend(module: ModuleType, description: Description, settings: BackendSettings, **beside: Any) -> Backend:
    weights = description.open_weights()
    calibration = calibration_ids(description.spec, description.tokenizer) if settings.quantize == "int4" else ()
    settings = replace(settings, calibration=calibration, name=description.name, identity=description.identity())
    return module.open_backend(description.spec, weights, settings, **beside)


def _settings(description: Description, keywords: Keywords) -> BackendSettings:
    spec = description.spec
    context = keywords.context or spec.context
    # Only ALiBi is made to reach past the length that it was trained on.
    if context > spec.context and not all(isinstance(layer.attention.position, Alibi) for layer in spec.layers):
        raise ArgumentError(f"context is {context}, but this model has positions for {spec.context} tokens. Lower it.")
    return BackendSettings(
        description.stored_dtype,
        context,
        keywords.quantize,
        keywords.dtype,
        keywords.device,
        keywords.threads,
        keywords.cache_tokens,
        stored=description.stored,
    )


def _capacity(backend: Backend) -> int:
    return backend.limits.pages * backend.limits.page_size


def _retained_tokens(backend: Backend, keywords: Keywords, context: int) -> int:
    if not keywords.prefix_cache:
        return 0
    return max(RETAINED_TOKENS, context) if keywords.device == "cpu" else _capacity(backend)


def _prompter(description: Description, keywords: Keywords, context: int, backend: Backend) -> Prompter:
    spec = description.spec
    longest = max(spec.context, description.longest_context)
    cure = f", or load with a context of up to {longest}" if context < longest else ""
    if (capacity := min(_capacity(backend), keywords.cache_tokens or context)) < context:
        if keywords.context and not keywords.cache_tokens:
            warn(f"The context is {capacity} tokens, not {context}: no more fit in the KV cache. Set cache_tokens.")
        context, cure = capacity, ", or load with more cache_tokens, as the KV cache sets this limit"
    defaults = checkpoint_defaults(description.generation)
    return Prompter(description.tokenizer, spec.vocabulary, context, cure, frozenset(description.end_tokens), defaults)


def _describe_draft(draft: Source | Description | None, target: Description) -> Description | None:
    if draft is None or draft == "lookup":
        return None
    small = draft if isinstance(draft, Description) else describe(draft)
    if small.tokenizer and target.tokenizer:
        ids = range(max(small.tokenizer.size, target.tokenizer.size))
        same = all(small.tokenizer.token_bytes(token) == target.tokenizer.token_bytes(token) for token in ids)
    else:
        same = small.spec.vocabulary == target.spec.vocabulary
    if not same:
        raise ArgumentError(
            f"The draft model {small.name!r} has another vocabulary than {target.name!r}. Choose a small model of the "
            "same family, or draft='lookup'."
        )
    return small


def _open_draft(
    module: ModuleType,
    small: Description,
    target: Description,
    keywords: Keywords,
    like: BackendSettings,
    **beside: Any,
) -> tuple[Backend, Drafter]:
    context = min(like.context, small.spec.context)
    cache_tokens = keywords.cache_tokens or max(context, RETAINED_TOKENS)
    settings = replace(like, context=context, cache_tokens=cache_tokens)
    settings = replace(settings, stored_dtype=small.stored_dtype, stored=small.stored)
    small, settings = _download(module, small, settings)
    backend = _open_backend(module, small, settings, **beside)
    vocabulary = min(small.spec.vocabulary, target.spec.vocabulary)
    retained = _retained_tokens(backend, keywords, context)
    return backend, ModelDrafter(backend, min(context, _capacity(backend)), vocabulary, retained)

"""`load`: checks its keywords, then wires a checkpoint, a back end and the engine together."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from unstall.api.keywords import Keywords, ModelName, check_keywords
from unstall.api.options import checkpoint_defaults
from unstall.api.prompts import Prompter
from unstall.api.runtime import Runtime
from unstall.backends.devices import AllowedDevices, plan_here, under_torchrun
from unstall.backends.opening import open_layout
from unstall.backends.protocol import Backend
from unstall.core import checks, extras
from unstall.core.errors import ArgumentError, UnsupportedError, warn
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.engine import Engine
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.speculation import Drafter, Speculation
from unstall.formats.description import Description, describe
from unstall.model import Model, runtime_of
from unstall.placement.layout import Layout
from unstall.placement.report import Placement
from unstall.placement.settings import BackendSettings

# On a CPU, remembered pages are memory that would otherwise never be touched.
RETAINED_TOKENS = 16384
SHORT_CONTEXT = 1024


def load(
    source: ModelName,
    *,
    quantize: str | None = None,
    dtype: Any = "auto",
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    context: int | None = None,
    cache_tokens: int | None = None,
    prefix_cache: bool = True,
    draft: ModelName | None = "auto",
    vram_budget: float | str | None = None,
    tensor_parallel: int = 1,
    adapter: ModelName | None = None,
    tokenizer: ModelName | None = None,
    chat_template: ModelName | None = None,
    revision: str | None = None,
    activation: str | None = None,
    **unknown: Any,
) -> Model:
    """Load a model from a hub name, a folder, a GGUF file or "owner/repository:Q4_K_M".

    Args:
        quantize: "int8" or "int4". None keeps the checkpoint's precision.
        dtype: "float32" (weights, arithmetic and KV cache: the parity mode), "bfloat16" or "float16".
        device: "cpu", "cuda" or "cuda:N". "auto" takes a GPU when there is one, and more if it is too small.
        backend: "native" (C++ on the CPU) or "torch" (PyTorch on `device`).
        threads: by default, the physical cores that this process may use.
        context: the most tokens in one sequence. By default the model's, as far as the KV cache allows.
        cache_tokens: the KV cache's size. By default a bounded share of the memory that the weights leave.
        prefix_cache: reuse what earlier prompts have computed.
        draft: "lookup", None, or a small model with the same vocabulary. It changes the speed, never the text.
            "auto" is "lookup" on the native back end and None on the other.
        vram_budget: the most to take on each GPU, as GiB or as text such as "5GB". By default, what is free.
            What does not fit runs on the CPU.
        tensor_parallel: shard every layer over this many GPUs, or processes where there is no GPU.
        adapter: a LoRA to merge into the weights.
        tokenizer: where to take the tokenizer from, in place of the checkpoint's.
        chat_template: a Jinja template, or its file, in place of the checkpoint's.
        revision: a branch, tag or commit on the hub.
        activation: "relu" for the GGUF file of a ReLU model, as such files do not name their activation.
    """
    checks.known_names("keyword", unknown, list(load.__kwdefaults__ or ()))
    keywords = check_keywords(
        quantize,
        dtype,
        device,
        backend,
        threads,
        context,
        cache_tokens,
        prefix_cache,
        draft,
        vram_budget,
        tensor_parallel,
    )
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


def open_draft(model: Model, draft: ModelName | Description, **keywords: Any) -> Speculation:
    """For `Engine.speculate`, on a model that was started with these keywords. It takes what memory that left."""
    runtime = runtime_of(model)
    target = runtime.checkpoint
    checked = check_keywords(**keywords, draft=draft)
    small = _describe_draft(checked.draft, target)
    if small is None:
        return Speculation(LookupDrafter())
    like = replace(checked.settings(target), context=runtime.prompter.context)
    allowed = _after(checked.allowed, model.placement)
    return Speculation(_open_draft(small, target, checked, like, allowed, runtime.backend)[2])


def _assemble(description: Description, keywords: Keywords) -> Model:
    allowed, notes = keywords.allowed, _check_request(description, keywords)
    small = _describe_draft(keywords.draft, description)
    description, settings, layout = _download(description, keywords.settings(description), allowed)
    with ExitStack() as unless_loaded:
        drafter: Drafter | None = None
        beside = None
        if small is not None:
            # The small model comes first, so that the KV cache's share is taken from what both models leave.
            beside, used, drafter = _open_draft(small, description, keywords, settings, _before(allowed, layout))
            unless_loaded.callback(beside.close)
            allowed = _after(allowed, used)
            layout = plan_here(description.spec, settings, allowed, description.neuron_counts)
        backend, placement = _open(
            description, settings, allowed, replace(layout, notes=(*notes, *layout.notes)), beside
        )
        unless_loaded.callback(backend.close)
        native = placement.backend == "native"
        if keywords.draft == "lookup" or (keywords.draft == "auto" and native):
            drafter = LookupDrafter()
        prompter = _prompter(description, keywords, settings.context, backend)
        retained = _retained_tokens(backend, keywords, prompter.context)
        loop = Loop(backend, retained, Speculation(drafter) if drafter else None)
        unless_loaded.pop_all()
    return Model(Runtime(description, Engine(loop, survives_fork=native), prompter, placement))


def _check_request(description: Description, keywords: Keywords) -> tuple[str, ...]:
    """Returns a note for each keyword that can have no effect."""
    allowed = keywords.allowed
    if allowed.backend == "torch" or allowed.ranks > 1:
        keyword = "backend='torch'" if allowed.backend == "torch" else "tensor_parallel"
        extras.require(keyword, [extras.TORCH])
    if allowed.ranks > 1 and description.again is None:
        raise UnsupportedError("Each rank reads its shard from the model's files. Load it by name, not from memory.")
    if allowed.ranks > 1 and under_torchrun(allowed.ranks) and keywords.draft not in ("auto", None):
        raise UnsupportedError("Under torchrun the ranks would each time their drafts and differ. Leave out draft.")
    if allowed.budget is not None and allowed.backend == "native":
        return ("vram_budget has no effect, as no GPU is in use: the whole model runs on the CPU.",)
    return ()


def _download(
    description: Description, settings: BackendSettings, allowed: AllowedDevices
) -> tuple[Description, BackendSettings, Layout]:
    """The plan is made from the config alone first, and again with what the weights have settled."""
    layout = plan_here(description.spec, settings, allowed, description.neuron_counts)
    if description.download is None:
        return description, settings, layout
    description = replace(description.download(), again=description.again)
    return _download(description, replace(settings, stored_dtype=description.stored_dtype), allowed)


def _open(
    description: Description, settings: BackendSettings, allowed: AllowedDevices, layout: Layout, beside: Backend | None
) -> tuple[Backend, Placement]:
    for note in layout.notes:  # before the wait for the weights, so that the user can still change their mind
        warn(note)
    backend = open_layout(layout, description, allowed, beside)
    own = backend.placement
    devices = own.devices or tuple(partition.footprint for partition in layout.partitions)
    return backend, replace(own, devices=devices, notes=(*layout.notes, *own.notes))


def _before(allowed: AllowedDevices, target: Layout) -> AllowedDevices:
    """A draft model gets no place on a GPU that its target's weights, and a modest KV cache, could have."""
    reserved = {
        partition.device.name: partition.footprint.total
        - partition.footprint.cache * max(0, partition.cache_tokens - SHORT_CONTEXT) // partition.cache_tokens
        for partition in target.partitions
        if not partition.device.backend.is_host
    }
    return replace(allowed, reserved=reserved)


def _after(allowed: AllowedDevices, other: Placement) -> AllowedDevices:
    """A draft model and its target share each budget. Both count the CUDA context, which errs on the safe side."""
    return replace(allowed, taken={device.device: device.total for device in other.devices})


def _capacity(backend: Backend) -> int:
    return backend.limits.pages * backend.limits.page_size


def _retained_tokens(backend: Backend, keywords: Keywords, context: int) -> int:
    if not keywords.prefix_cache:
        return 0
    return max(RETAINED_TOKENS, context) if keywords.allowed.device == "cpu" else _capacity(backend)


def _prompter(description: Description, keywords: Keywords, context: int, backend: Backend) -> Prompter:
    spec = description.spec
    longest = max(spec.context, description.longest_context)
    cure = f", or load with a context of up to {longest}" if context < longest else ""
    if (capacity := min(_capacity(backend), keywords.cache_tokens or context)) < context:
        if (keywords.context or capacity < SHORT_CONTEXT) and not keywords.cache_tokens:
            warn(f"The context is {capacity} tokens, not {context}: no more fit in the KV cache. Set cache_tokens.")
        context, cure = capacity, ", or load with more cache_tokens, as the KV cache sets this limit"
    defaults = checkpoint_defaults(description.generation)
    return Prompter(description.tokenizer, spec.vocabulary, context, cure, frozenset(description.end_tokens), defaults)


def _describe_draft(draft: ModelName | Description | None, target: Description) -> Description | None:
    if draft is None or draft in ("auto", "lookup"):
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
    small: Description,
    target: Description,
    keywords: Keywords,
    like: BackendSettings,
    allowed: AllowedDevices,
    beside: Backend | None = None,
) -> tuple[Backend, Placement, Drafter]:
    context, allowed = min(like.context, small.spec.context), replace(allowed, ranks=1)
    cache_tokens = keywords.cache_tokens or max(context, RETAINED_TOKENS)
    settings = replace(like, context=context, cache_tokens=cache_tokens)
    settings = replace(settings, stored_dtype=small.stored_dtype, stored=small.stored)
    if allowed.backend == "torch" and plan_here(small.spec, settings, allowed).on_gpus < 1:
        settings = replace(settings, cache_tokens=keywords.cache_tokens)  # as much as there is room for
    small, settings, layout = _download(small, settings, allowed)
    notes = tuple(f"Of the draft model, which gets what its target leaves: {note}" for note in layout.notes)
    backend, placement = _open(small, settings, allowed, replace(layout, notes=notes), beside)
    vocabulary = min(small.spec.vocabulary, target.spec.vocabulary)
    retained = _retained_tokens(backend, keywords, context)
    return backend, placement, ModelDrafter(backend, min(context, _capacity(backend)), vocabulary, retained)

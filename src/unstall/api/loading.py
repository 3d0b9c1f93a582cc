"""`load`, in a straight line: options, checkpoint, layout, weights, back end, runtime."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, Literal

from unstall.api.defaults import checkpoint_defaults, warn_of_settings_not_followed
from unstall.api.prompts import Prompter, no_head
from unstall.api.runtime import Runtime
from unstall.backends.devices import AllowedDevices, allowed_devices, plan_here, under_torchrun
from unstall.backends.lossless import check_lossless, in_16_bits, lossless_on_torch
from unstall.backends.opening import backend_settings, idle_cpu_moe, open_layout, quantising_again
from unstall.backends.protocol import Backend
from unstall.core import checks, extras
from unstall.core.errors import ArgumentError, OverPlanError, UnstallError, UnsupportedError, warn
from unstall.engine.draft_model import ModelDrafter
from unstall.engine.engine import Engine
from unstall.engine.lookup import LookupDrafter
from unstall.engine.loop import Loop
from unstall.engine.speculation import Drafter, Speculation
from unstall.engine.state.boundaries import ControlTokens
from unstall.formats.checkpoint import Checkpoint
from unstall.formats.opening import open_checkpoint
from unstall.load_options import LoadOptions, ModelName
from unstall.model import Model, runtime_of
from unstall.placement.layout import Layout
from unstall.placement.report import Placement
from unstall.placement.settings import BackendSettings

# On a CPU, remembered pages are memory that would otherwise never be touched.
RETAINED_TOKENS = 16384
SHORT_CONTEXT = 1024
_NARROWER_CACHE = ". With kv_cache='int8', the same memory holds nearly twice as many"
_WIDENED = (
    "The weights did not fit the memory that was planned for them in 12 bits, as after pruning, so they are planned "
    "again in 16. dtype='bfloat16' spares the first attempt."
)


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
    kv_cache: str = "auto",
    state_slots: int | None = None,
    prefix_cache: bool = True,
    draft: ModelName | None = "auto",
    vram_budget: float | str | None = None,
    n_cpu_moe: int | None = None,
    cpu_moe: bool = False,
    tensor_parallel: int = 1,
    adapter: ModelName | Literal[False] | None = None,
    tokenizer: ModelName | None = None,
    chat_template: ModelName | None = None,
    revision: str | None = None,
    activation: str | None = None,
    **unknown: Any,
) -> Model:
    """Load a model from a hub name, a folder, a GGUF file or "owner/repository:Q4_K_M". A LoRA's loads its base too.

    Args:
        quantize: "int8", "int4", or "lossless": a bfloat16 checkpoint's own values in about 12 bits. None keeps the
            checkpoint's precision, and is "lossless" on processors where that is faster, unless `dtype` is given.
        dtype: "float32" (weights, arithmetic and KV cache: the parity mode), "bfloat16" or "float16".
        device: "cpu", "cuda" or "cuda:N". "auto" takes a GPU when there is one, and more if it is too small.
        backend: "native" (C++ on the CPU) or "torch" (PyTorch on `device`).
        threads: by default, the physical cores that this process may use.
        context: the most tokens in one sequence. By default the model's, as far as the KV cache allows.
        cache_tokens: the KV cache's size. By default a bounded share of the memory that the weights leave.
        kv_cache: "int8" holds nearly twice the tokens in the same memory, at a small cost in quality. "auto" is 16
            bits, or 32 with dtype="float32".
        state_slots: how many recurrent states a hybrid model holds: three for each sequence that runs, and up to half
            for the prefix cache. By default eight, and as many more as take the KV cache's memory again.
        prefix_cache: reuse what earlier prompts have computed, and draft from earlier replies.
        draft: "lookup", "mtp" (the checkpoint's own draft head), None, or a small model with the same vocabulary. It
            changes the speed, never the text.
            "auto" is "lookup" on the native back end and None on the other.
        vram_budget: the most to take on each GPU, as GiB or as text such as "5GB". By default, what is free.
            What does not fit runs on the CPU: in a mixture of experts, the first layers' experts.
        n_cpu_moe: keep the experts of the first this many layers in RAM, even if the GPU has room for them.
        cpu_moe: the same for every layer.
        tensor_parallel: shard every layer over this many GPUs, or processes where there is no GPU.
        adapter: a LoRA to merge into the weights. By default the one that `source` holds, if any; False for none.
        tokenizer: where to take the tokenizer from, in place of the checkpoint's.
        chat_template: a Jinja template, or its file, in place of the checkpoint's.
        revision: a branch, tag or commit on the hub.
        activation: "relu" for the GGUF file of a ReLU model, as such files do not name their activation.
    """
    checks.known_names("keyword", unknown, list(load.__kwdefaults__ or ()))
    options = LoadOptions.checked(
        quantize=quantize,
        dtype=dtype,
        device=device,
        backend=backend,
        threads=threads,
        context=context,
        cache_tokens=cache_tokens,
        kv_cache=kv_cache,
        state_slots=state_slots,
        prefix_cache=prefix_cache,
        draft=draft,
        vram_budget=vram_budget,
        n_cpu_moe=n_cpu_moe,
        cpu_moe=cpu_moe,
        tensor_parallel=tensor_parallel,
        adapter=adapter,
        tokenizer=tokenizer,
        chat_template=chat_template,
        revision=revision,
        activation=activation,
    )
    allowed = allowed_devices(options)  # first, so that a wrong device costs no download
    checkpoint = open_checkpoint(source, options)
    model = start(checkpoint, options, allowed, needs_head=False)
    if checkpoint.is_for_embedding:  # so that a load downloads all that the model will need
        with suppress(UnstallError):  # it may only be wanted for generating. `embed` raises the error again
            _ = runtime_of(model).embedder
    warn_of_settings_not_followed(checkpoint.name, checkpoint.generation, model.context)
    return model


def start(
    checkpoint: Checkpoint, options: LoadOptions, allowed: AllowedDevices | None = None, needs_head: bool = True
) -> Model:
    """`load`, for a checkpoint that is already open."""
    allowed = allowed or allowed_devices(options)
    notes = _check_request(checkpoint, options, allowed)
    small = None if options.draft_model is None else open_checkpoint(options.draft_model, LoadOptions())
    if small is not None:
        _check_vocabularies(small, checkpoint)

    _download(checkpoint, backend_settings(checkpoint, options, allowed.device), allowed)
    if needs_head and not checkpoint.has_head:
        raise no_head(checkpoint.name)
    check_lossless(checkpoint, options)  # only now, as the weights can settle the dtype
    settings = backend_settings(checkpoint, options, allowed.device)
    layout = _plan(checkpoint, settings, allowed)
    notes += quantising_again(checkpoint, options) + lossless_on_torch(options, layout)

    with ExitStack() as unless_loaded:
        drafter: Drafter | None = None
        draft_backend = None
        if small is not None:
            # The small model comes first, so that the KV cache's share is taken from what both models leave.
            left_for_draft = _reserving(allowed, layout)
            draft_backend, taken, drafter = _open_draft(small, checkpoint, options, settings, left_for_draft)
            unless_loaded.callback(draft_backend.close)
            allowed = _sharing_budget(allowed, taken)
            layout = _plan(checkpoint, settings, allowed)
        layout, backend, placement = _open_or_widen(checkpoint, layout, notes, allowed, draft_backend)
        unless_loaded.callback(backend.close)

        if settings.draft_head:
            drafter, placement = _open_draft_head(checkpoint, layout, backend, placement)
            unless_loaded.callback(drafter.close)

        native = placement.backend == "native"
        drafts = drafter or options.draft == "lookup" or (options.draft == "auto" and native)
        prompter = _prompter(checkpoint, options, settings.context, backend)
        retained = _retained_tokens(backend, options, allowed, prompter.context)
        growth = layout.growth()
        speculation = new_speculation(drafter, growth, prompter, options) if drafts else None
        loop = Loop(backend, retained, speculation, _control_tokens(checkpoint))
        unless_loaded.pop_all()
    return Model(Runtime(checkpoint, Engine(loop, survives_fork=native), prompter, placement, growth))


def add_draft_model(model: Model, small: Checkpoint, options: LoadOptions) -> Speculation:
    """For `Engine.speculate`, on a model that was started with these options. It takes what memory that left."""
    runtime = runtime_of(model)
    target = runtime.checkpoint
    _check_vocabularies(small, target)
    allowed = _sharing_budget(allowed_devices(options), model.placement)
    like = replace(backend_settings(target, options, allowed.device), context=runtime.prompter.context, draft_head=None)
    _, _, drafter = _open_draft(small, target, options, like, allowed, runtime.backend)
    return new_speculation(drafter, runtime.growth, runtime.prompter, options)


def new_speculation(
    model: Drafter | None, growth: Callable[[int], float], prompter: Prompter, options: LoadOptions
) -> Speculation:
    """Lookup comes with every draft model. Like the prefix cache, remembered replies tell one caller of another."""
    spaced = prompter.tokenizer.with_space if prompter.tokenizer else None
    return Speculation(model, growth, LookupDrafter(options.prefix_cache, spaced))


def _check_request(checkpoint: Checkpoint, options: LoadOptions, allowed: AllowedDevices) -> tuple[str, ...]:
    """Returns a note for each keyword that can have no effect."""
    if allowed.backend == "torch":
        extras.require("backend='torch'", [extras.TORCH])
    if allowed.ranks > 1:
        extras.require("tensor_parallel", [extras.TORCH])
        checkpoint.reopener()  # refuses one that has no files
        if under_torchrun(allowed.ranks) and options.draft not in ("auto", None):
            raise UnsupportedError("Under torchrun the ranks would each time their drafts and differ. Leave out draft.")
    notes = idle_cpu_moe(checkpoint.spec, options, has_gpu=allowed.backend == "torch")
    if allowed.budget is not None and allowed.backend == "native":
        return ("vram_budget has no effect, as no GPU is in use: the whole model runs on the CPU.", *notes)
    return notes


def _download(checkpoint: Checkpoint, settings: BackendSettings, allowed: AllowedDevices) -> None:
    """A model that cannot fit is refused first. That plan is not kept, as the weights can settle the head and dtype."""
    if not checkpoint.is_downloaded:
        _plan(checkpoint, settings, allowed)
        checkpoint.download()
    if settings.draft_head:
        checkpoint.draft_head().download()


def _plan(checkpoint: Checkpoint, settings: BackendSettings, allowed: AllowedDevices) -> Layout:
    return plan_here(checkpoint.spec, settings, allowed, checkpoint.neuron_counts)


def _open(
    checkpoint: Checkpoint, layout: Layout, allowed: AllowedDevices, threads_of: Backend | None
) -> tuple[Backend, Placement]:
    for note in layout.notes:  # before the wait for the weights, so that the user can still change their mind
        warn(note)
    backend = open_layout(layout, checkpoint, allowed, threads_of)
    own = backend.placement
    devices = own.devices or tuple(partition.footprint for partition in layout.partitions)
    own = replace(own, state_slots=backend.limits.slots, snapshots=backend.limits.snapshots)
    kv_cache = layout.partitions[0].settings.kv_cache
    return backend, replace(own, devices=devices, kv_cache=kv_cache, notes=(*layout.notes, *own.notes))


def _open_or_widen(
    checkpoint: Checkpoint, layout: Layout, notes: tuple[str, ...], allowed: AllowedDevices, threads_of: Backend | None
) -> tuple[Layout, Backend, Placement]:
    """A plan gives the KV cache what `lossless` should save. If the weights do not compress, it is made again."""
    try:
        return layout, *_open(checkpoint, replace(layout, notes=(*notes, *layout.notes)), allowed, threads_of)
    except OverPlanError:
        if (wider := in_16_bits(layout)) is None:
            raise
    # Outside the handler, so that the first attempt's memory is free.
    warn(_WIDENED)
    layout = _plan(checkpoint, wider, allowed)
    return layout, *_open(checkpoint, replace(layout, notes=(*notes, _WIDENED, *layout.notes)), allowed, threads_of)


def _capacity(backend: Backend) -> int:
    return backend.limits.pages * backend.limits.page_size


def _retained_tokens(backend: Backend, options: LoadOptions, allowed: AllowedDevices, context: int) -> int:
    if not options.prefix_cache:
        return 0
    return max(RETAINED_TOKENS, context) if allowed.device == "cpu" else _capacity(backend)


def _control_tokens(checkpoint: Checkpoint) -> ControlTokens:
    tokenizer, ends = checkpoint.tokenizer, frozenset(checkpoint.end_tokens)
    if tokenizer is None:
        return ControlTokens(ends)
    return ControlTokens(ends if tokenizer.eos_id is None else ends | {tokenizer.eos_id}, tokenizer.codec.added_ids)


def _prompter(checkpoint: Checkpoint, options: LoadOptions, context: int, backend: Backend) -> Prompter:
    spec = checkpoint.spec
    longest = max(spec.context, checkpoint.longest_context)
    cure = f", or load with a context of up to {longest}" if context < longest else ""
    if (capacity := min(_capacity(backend), options.cache_tokens or context)) < context:
        narrower = "" if options.kv_cache == "int8" else _NARROWER_CACHE
        if (options.context or capacity < SHORT_CONTEXT) and not options.cache_tokens:
            why = f"The context is {capacity} tokens, not {context}: no more fit in the KV cache."
            warn(f"{why} Set cache_tokens{narrower}.")
        context, cure = capacity, f", or load with more cache_tokens, as the KV cache sets this limit{narrower}"
    defaults = checkpoint_defaults(checkpoint.generation, spec.vocabulary)
    ends = frozenset(checkpoint.end_tokens)
    return Prompter(checkpoint.tokenizer, spec.vocabulary, context, cure, ends, defaults, checkpoint.has_head)


def _check_vocabularies(small: Checkpoint, target: Checkpoint) -> None:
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


def _reserving(allowed: AllowedDevices, target: Layout) -> AllowedDevices:
    """A draft model gets no place on a GPU that its target's weights, and a modest KV cache, could have."""
    reserved = {}
    for partition in target.partitions:
        if not partition.device.backend.is_host:
            modest = partition.with_cache(min(partition.cache_tokens, SHORT_CONTEXT))
            reserved[partition.device.name] = modest.footprint.total
    return replace(allowed, reserved=reserved)


def _sharing_budget(allowed: AllowedDevices, other: Placement) -> AllowedDevices:
    """A draft model and its target share each budget. Both count the CUDA context, which errs on the safe side."""
    return replace(allowed, taken={device.device: device.total for device in other.devices})


def _open_draft_head(
    checkpoint: Checkpoint, layout: Layout, model: Backend, placement: Placement
) -> tuple[Drafter, Placement]:
    from unstall.backends.draft_head import open_draft_head, with_draft_head
    from unstall.engine.draft_head import HeadDrafter

    backend = open_draft_head(layout, checkpoint, model)
    own_layers = len(checkpoint.draft_head().spec.layers)
    drafter = HeadDrafter(backend, own_layers, model.limits, len(checkpoint.spec.layers))
    return drafter, with_draft_head(placement, backend.placement)


def _open_draft(
    small: Checkpoint,
    target: Checkpoint,
    options: LoadOptions,
    like: BackendSettings,
    allowed: AllowedDevices,
    threads_of: Backend | None = None,
) -> tuple[Backend, Placement, Drafter]:
    """`like` are the target's settings."""
    allowed = replace(allowed, ranks=1)
    _download(small, _draft_settings(small, like, allowed), allowed)
    if not small.has_head:
        raise ArgumentError(f"The draft model {small.name!r} is an embedding model. Choose one that generates text.")
    settings = _draft_settings(small, like, allowed)
    layout = _plan(small, settings, allowed)
    notes = tuple(f"Of the draft model, which gets what its target leaves: {note}" for note in layout.notes)
    backend, placement = _open(small, replace(layout, notes=notes), allowed, threads_of)
    vocabulary = min(small.spec.vocabulary, target.spec.vocabulary)
    retained = _retained_tokens(backend, options, allowed, settings.context)
    context = min(settings.context, _capacity(backend))
    return backend, placement, ModelDrafter(backend, context, vocabulary, retained, _control_tokens(target))


def _draft_settings(small: Checkpoint, like: BackendSettings, allowed: AllowedDevices) -> BackendSettings:
    context = min(like.context, small.spec.context)
    settings = replace(like, context=context, stored_dtype=small.stored_dtype, stored=small.stored, n_cpu_moe=0)
    bounded = replace(settings, cache_tokens=like.cache_tokens or max(context, RETAINED_TOKENS))
    if allowed.backend == "torch" and plan_here(small.spec, bounded, allowed).on_gpus < 1:
        return settings  # its KV cache is then as large as there is room for
    return bounded

"""Measures a model that unstall runs, by watching the steps that reach its back end."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from statistics import mean
from types import SimpleNamespace
from typing import Any, NamedTuple

from unstall.backends.protocol import Backend
from unstall.core.errors import ArgumentError, CheckpointError
from unstall.doctor import outlook, profiles, speed
from unstall.doctor.records import Interface, MachineInfo, Measurements, Trouble, WeightGroup
from unstall.doctor.runs import DRAFTS_OFF, Clock, RunSettings, Timing, affordable, any_prompt, floor_of
from unstall.ir.spec import Attention
from unstall.ir.step import Drawn, Step
from unstall.model import Model, runtime_of
from unstall.placement.report import Placement, states_in_words

Generate = Callable[[int], Any]  # makes that many tokens
AfterStep = Callable[[Step, float], None]  # with its seconds in the back end

_TRACED_STEPS, _TRACED_SECONDS = 32, 2.0
_PLAIN_OPS = "plain PyTorch"


class _Watched:
    """Stands in for a back end, and reports each step once its result has been read."""

    def __init__(self, backend: Backend, after_step: AfterStep) -> None:
        self._backend, self._after_step = backend, after_step

    def submit(self, step: Step) -> SimpleNamespace:
        start, handle = time.perf_counter(), self._backend.submit(step)

        def result() -> list[Drawn]:
            drawn = handle.result()
            self._after_step(step, time.perf_counter() - start)
            return drawn

        return SimpleNamespace(result=result)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


class _Run(NamedTuple):
    timing: Timing
    tokens: list[int]  # that each of its steps computed
    backend_seconds: list[float]


def measure(
    held: Any, interface: Interface, given: Any, settings: RunSettings, machine: MachineInfo
) -> tuple[Measurements, list[Any]]:
    """`held` is what the user holds. Also returns the traced steps, where the back end has them."""
    with ExitStack() as stack:
        placement = _inside(held).placement
        here = placement.backend != "ranks"
        gpus = sorted({part.device for part in placement.parts} - {"cpu"}) if here else []
        in_torch = bool(gpus) or placement.backend == "torch"
        if in_torch or not isinstance(held, Model):
            from unstall.doctor import with_torch

            stack.enter_context(with_torch.sparing_the_rng(gpus))
        call, lengths = (_own_call if isinstance(held, Model) else _transformers_call)(held, given, settings)
        # A batch's first prompts are answered while the last are still being read, and must not end before those.
        lead = sum(lengths[1:]) // _backend(_inside(held)).limits.step_tokens + 1 if len(lengths) > 1 else 0
        room = _inside(held).context - max(lengths) - lead
        settings.length(room)

        def generate(tokens: int) -> None:
            call(tokens + lead)

        generate(2)  # pages the weights in. An accelerated model may also take a new copy of them
        model = _inside(held)
        drafted = stack.enter_context(_without_drafts(model))
        tokens = settings.length(room, min(_timed(model, generate, 4).timing.step_seconds))
        with with_torch.sampling_utilization(gpus) if gpus else nullcontext([]) as samples:
            run = _timed(model, generate, tokens)
        checkpoint, backend = runtime_of(model).checkpoint, _backend(model)
        reads = speed.bytes_read(model, min(run.tokens))
        weights = tuple(WeightGroup(part.name, part.device, part.encoding, part.bytes, read) for part, read in reads)
        # Only the back end knows of kernels that failed after loading.
        notes = tuple(dict.fromkeys(model.placement.notes + backend.placement.notes))
        m = Measurements(
            name=checkpoint.name,
            interface=interface,
            weights=weights,
            sequences=min(run.tokens),
            prompt_tokens=max(lengths),
            step_seconds=run.timing.step_seconds,
            step_tokens=tuple(run.tokens[:3]),
            profile=profiles.from_waits(run.timing.step_seconds, run.backend_seconds),
            floor_seconds=floor_of(weights, machine, speed.side_by_side(placement), here),
            threads=backend.placement.threads if any(p.device == "cpu" and p.read_bytes for p in weights) else None,
            busy_cores=run.timing.busy_cores,
            card_utilization=mean(samples) if samples else None,
            outlook=outlook.from_checkpoint(checkpoint, machine),
            notes=notes + _state_note(model.placement) + (DRAFTS_OFF,) * (drafted or settings.drafted),
            cache_read_bytes=_cache_read_bytes(model, lengths),
            kv_cache=model.placement.kv_cache,
            tool_format=_tool_format(model),
        )
        if hasattr(backend, "tracing"):
            with backend.tracing() as trace:
                generate(min(tokens, max(4, affordable(_TRACED_STEPS, _TRACED_SECONDS, m.step))))
            decodes = [step for step in trace[1:] if step.tokens == m.sequences]
            working = mean(m.step_seconds) * m.busy_cores / min(m.threads or 1, machine.cpus)
            return replace(m, profile=profiles.from_native(decodes, working)), trace
        return _profiled(m, model, generate, run.timing) if in_torch else m, []


def _cache_read_bytes(model: Model, lengths: list[int]) -> int:
    if model.placement.backend != "native" or model.placement.kv_cache == "int8":
        return 0
    mixers = [layer.mixer for layer in runtime_of(model).checkpoint.spec.layers if isinstance(layer.mixer, Attention)]
    return sum(4 * one.kv_width * min(length, one.window or length) for one in mixers for length in lengths)


def _state_note(placement: Placement) -> tuple[str, ...]:
    if not placement.state_slots:
        return ()
    states = states_in_words(placement.state_slots, placement.snapshots, placement.state_bytes)
    return (f"It holds {states}. A sequence takes three; state_slots sets their number.",)


def _tool_format(model: Model) -> str | None:
    turn_format = runtime_of(model).prompter.turn_format
    try:
        return turn_format.describe() if turn_format else None
    except CheckpointError as error:  # the speed is still worth reporting
        return f"none. {error}"


def _profiled(m: Measurements, model: Model, generate: Generate, timing: Timing) -> Measurements:
    from unstall.backends.torch.toolchain import FELL_BACK
    from unstall.doctor import with_torch

    def marked(count: int) -> None:
        with _watching(model, lambda step, _: with_torch.mark_step() if _decodes(step) else None):
            generate(count)

    backend, on_gpu = _backend(model), m.on_gpu
    profile, notes = with_torch.profile(marked, timing, on_gpu, on_gpu and "cpu" in m.devices, m.card_utilization)
    plain = hasattr(backend, "state") and any(part.kernels == _PLAIN_OPS for part in backend.placement.parts)
    failures = [note.removeprefix(FELL_BACK) for note in m.notes if note.startswith(FELL_BACK)]
    return replace(
        m,
        profile=profile,
        quantization=with_torch.race(with_torch.plain_quantized_layers(backend.state), m.sequences) if plain else None,
        kernel_trouble=Trouble("its kernels failed to launch", failures[0]) if failures else None,
        notes=notes + tuple(note for note in m.notes if not note.startswith(FELL_BACK)),
    )


def _timed(model: Model, generate: Generate, tokens: int) -> _Run:
    """The steps after the last one that read any of a prompt, for as long as no sequence ends."""
    clock = Clock()
    steps: list[tuple[int, float]] = []

    def after_step(step: Step, seconds: float) -> None:
        nonlocal clock
        if not _decodes(step):
            clock = Clock()
            steps.clear()
        elif len(steps) > 1 and len(step.tokens) != steps[-1][0]:
            return
        clock.tick()
        steps.append((len(step.tokens), seconds))

    with _watching(model, after_step):
        generate(tokens)
    return _Run(clock.timing(), [count for count, _ in steps[1:]], [seconds for _, seconds in steps[1:]])


def _decodes(step: Step) -> bool:
    return len(step.tokens) == len(step.draws)


def _backend(model: Model) -> Any:
    return runtime_of(model).backend


@contextmanager
def _watching(model: Model, after_step: AfterStep) -> Iterator[None]:
    loop = runtime_of(model).loop
    backend = loop.backend
    loop.backend = _Watched(backend, after_step)
    try:
        yield
    finally:
        loop.backend = backend


@contextmanager
def _without_drafts(model: Model) -> Iterator[bool]:
    """Text that follows an arbitrary prompt repeats itself, which would flatter them. Yields whether they were on."""
    engine = runtime_of(model).engine
    speculation = engine.loop.speculation
    engine.speculate(None)
    try:
        yield speculation is not None
    finally:
        engine.speculate(speculation)


def _inside(held: Any) -> Model:
    return held if isinstance(held, Model) else held.unstall_model


def _own_call(model: Model, given: Any, settings: RunSettings) -> tuple[Generate, list[int]]:
    options = {name: value for name, value in settings.keywords.items() if name != "attention_mask"}
    if "json_schema" in options:
        raise ArgumentError("diagnose needs a text of a set length, which json_schema would end. Leave it out.")
    if isinstance(given, Mapping) and "input_ids" in given:
        given = given["input_ids"]
    given = given.tolist() if hasattr(given, "tolist") else given
    if given is None:
        given = any_prompt(runtime_of(model).checkpoint.spec.vocabulary, model.context)
    is_batch = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple | str)
    template = options.get("chat_template_kwargs")
    prompts = [model.tokenize(prompt, chat_template_kwargs=template) for prompt in (given if is_batch else [given])]

    def generate(tokens: int) -> None:
        model.generate_batch(
            prompts, progress=False, **options, max_new_tokens=tokens, min_new_tokens=0, ignore_eos=True
        )

    return generate, [len(prompt) for prompt in prompts]


def _transformers_call(held: Any, given: Any, settings: RunSettings) -> tuple[Generate, list[int]]:
    from unstall.doctor import with_torch

    model, keywords = _inside(held), dict(settings.keywords)
    ids = with_torch.prompt_tensor(given, keywords, runtime_of(model).checkpoint.spec.vocabulary, model.context)
    keywords |= dict.fromkeys(("eos_token_id", "max_time", "stop_strings", "prompt_lookup_num_tokens"))
    return lambda tokens: held.generate(ids, **keywords, max_new_tokens=tokens), [ids.shape[1]] * len(ids)

"""Measures a model that transformers runs. It adds no hook, and puts back whatever `generate` changes."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import mean, median
from typing import Any

import torch

from unstall.core.errors import ArgumentError
from unstall.doctor import inventory, outlook, profiles, with_torch
from unstall.doctor.findings import threads_mismatch
from unstall.doctor.records import MachineInfo, Measurements, Profile, is_gpu
from unstall.doctor.runs import DRAFTS_OFF, LEAST_TOKENS, MOST_TOKENS, Clock, RunSettings, Timing, floor_of

_UNDISTURBED = {"eos_token_id": None, "max_time": None, "stop_strings": None, "prompt_lookup_num_tokens": None}


class _Generations:
    """All ask for one length and are cut short, as a compiled model would be compiled again for another."""

    def __init__(self, model: Any, given: Any, settings: RunSettings) -> None:
        self._model, self._keywords = model, dict(settings.keywords)
        config = model.config.get_text_config()
        context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        table = model.get_input_embeddings().weight
        self.ids = with_torch.prompt_tensor(given, self._keywords, len(table), context or MOST_TOKENS)
        self.room = MOST_TOKENS if context is None else context - self.ids.shape[1]
        self._longest = settings.length(self.room)
        self._device = "cpu" if table.is_meta else table.device  # accelerate's hooks move the inputs
        self.sequences = len(self.ids)

    def run(self, tokens: int, after_step: Callable[[], None] = lambda: None, short: bool = False) -> Timing:
        clock, steps = Clock(), 0

        def step_ended(ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
            nonlocal steps
            after_step()
            clock.tick()
            steps += 1
            return torch.full((len(ids),), steps >= tokens, device=ids.device)

        keywords = {
            name: value.to(self._device) if isinstance(value, torch.Tensor) else value
            for name, value in self._keywords.items()
        }
        if "past_key_values" in keywords:
            keywords["past_key_values"] = copy.deepcopy(keywords["past_key_values"])
        ids = self.ids.to(self._device)
        if short:
            ids, keywords["attention_mask"] = ids[:, -1:], keywords["attention_mask"][:, -1:]
            keywords.pop("token_type_ids", None)
        keywords |= {**_UNDISTURBED, "max_new_tokens": self._longest, "max_length": None}
        if keywords.get("generation_config") is not None:  # transformers wants no settings beside one
            config = keywords["generation_config"] = copy.deepcopy(keywords["generation_config"])
            vars(config).update({name: keywords.pop(name) for name in vars(config).keys() & keywords.keys()})
        try:
            self._model.generate(input_ids=ids, stopping_criteria=[step_ended], **keywords)
        except ValueError as error:
            if steps:
                raise
            raise ArgumentError(f"The model's generate refused these arguments: {error}") from error
        return clock.timing()

    def setting(self, name: str) -> Any:
        configs = (self._keywords.get("generation_config"), getattr(self._model, "generation_config", None))
        given = (self._keywords.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in given if value is not None), None)


def measure(model: Any, given: Any, settings: RunSettings, machine: MachineInfo) -> Measurements:
    runs = _Generations(model, given, settings)
    rows = runs.sequences * max(runs.setting("num_beams") or 1, runs.setting("num_return_sequences") or 1)
    weights = inventory.list_weights(model, rows)
    places = {part.device for part in weights if part.read_bytes}
    fetched_to = inventory.fetched_to(model)
    gpus = sorted(filter(is_gpu, {fetched_to or "cpu", *(part.device for part in weights)}))
    on_cpu = not gpus or ("cpu" in places and not fetched_to)  # some of the arithmetic is
    offloaded = "disk" in places or (bool(gpus) and "cpu" in places)

    def mark() -> None:
        for gpu in gpus:  # so that a step's kernels lie between its marks
            torch.cuda.synchronize(gpu)
        with_torch.mark_step()

    def profiled(timing: Timing, short: bool = False) -> tuple[Profile, tuple[str, ...]]:
        return with_torch.profile(lambda n: runs.run(n, mark, short), timing, bool(gpus), offloaded, utilization)

    with _left_as_found(model), with_torch.sparing_the_rng(gpus):
        warm = runs.run(3)
        with with_torch.sampling_utilization(gpus) as samples:
            timing = runs.run(settings.length(runs.room, min(warm.step_seconds)))
        utilization = mean(samples) if samples else None
        with with_torch.tracing(shapes=True) as events:
            runs.run(3, mark)
        step_tokens = profiles.embedded_tokens(events)
        profile, notes = profiled(timing)
        recomputes = any(fed > rows for fed in step_tokens)
        threads = torch.get_num_threads()
        retimed = None
        if on_cpu and threads_mismatch(threads, machine):
            with _thread_count(machine.cores):
                retimed = median(runs.run(LEAST_TOKENS).step_seconds)
        return Measurements(
            name=str(getattr(model, "name_or_path", "") or type(model).__name__),
            interface="transformers",
            weights=weights,
            sequences=rows,
            prompt_tokens=runs.ids.shape[1],
            step_seconds=timing.step_seconds,
            step_tokens=step_tokens,
            profile=profile,
            floor_seconds=floor_of(weights, machine),
            threads=threads if on_cpu else None,
            busy_cores=timing.busy_cores,
            card_utilization=utilization,
            short_step_seconds=profiled(runs.run(4, short=True), short=True)[0].total if recomputes else None,
            max_length=settings.max_length,
            retimed_step_seconds=retimed,
            quantization=with_torch.race(inventory.quantized_layers(model), rows),
            fetched_to=fetched_to,
            cache_off=runs.setting("use_cache") is False,
            training=model.training,
            has_adapter=bool(getattr(model, "peft_config", None)),
            copyable=inventory.is_copyable(model),
            outlook=outlook.from_config(model.config.to_dict(), machine),
            notes=(*notes, DRAFTS_OFF) if settings.drafted or runs.setting("prompt_lookup_num_tokens") else notes,
        )


@contextmanager
def _left_as_found(model: Any) -> Iterator[None]:
    """`generate` leaves a static cache and a compiled step on a model, and PEFT swaps attributes of the one inside."""
    wrappers = [module for module in model.modules() if hasattr(module, "generate")]
    before = [dict(vars(module)) for module in wrappers]
    try:
        yield
    finally:
        for module, attributes in zip(wrappers, before, strict=True):
            for name in vars(module).keys() - attributes.keys():
                del vars(module)[name]
            vars(module).update(attributes)


@contextmanager
def _thread_count(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)

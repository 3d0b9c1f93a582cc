"""`generate`, with transformers' signature."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from unstall.core import checks
from unstall.core.errors import ArgumentError, warn
from unstall.hf.beams import search_beams
from unstall.hf.criteria import Criteria
from unstall.hf.job import make_job
from unstall.hf.past import hide_cache_in, read_past, take_cache, write_past
from unstall.hf.processors import Processors
from unstall.hf.rejections import rejection, unsupported
from unstall.hf.requests import beyond_engine
from unstall.hf.rows import generate_rows
from unstall.hf.runner import Runner
from unstall.hf.settings import resolve_settings
from unstall.hf.versions import CACHE_FIELD


def generate(
    model: Any,
    find_runner: Callable[[], Runner],
    inputs: torch.Tensor | None = None,
    generation_config: Any = None,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    prefix_allowed_tokens_fn: Any = None,
    synced_gpus: bool | None = None,
    assistant_model: Any = None,
    streamer: Any = None,
    **keywords: Any,
) -> Any:
    """`model` has the `config` and `generation_config` that the script sees and edits."""
    try:
        input_ids, mask = keywords.pop("input_ids", None), keywords.pop("attention_mask", None)
        tokenizer = keywords.pop("tokenizer", None)
        cache = take_cache(keywords)
        if inputs is not None and input_ids is not None:
            raise ArgumentError("Both inputs and input_ids were given. Pass one of them.")
        settings = resolve_settings(model, generation_config, keywords)
        assisted = settings.num_beams == 1 and (assistant_model is not None or settings.prompt_lookup_num_tokens)
        if assisted and settings.num_return_sequences > 1:
            raise ArgumentError("num_return_sequences must be 1 with assistant_model or prompt_lookup_num_tokens.")
        if settings.num_beams > 1 and streamer is not None:
            raise ArgumentError("A streamer cannot follow beam search. Set num_beams=1.")
        if streamer is not None and not hasattr(streamer, "put"):
            raise rejection(
                AttributeError, str(checks.refuse("streamer", streamer, "a streamer, such as TextStreamer"))
            )
        if prefix_allowed_tokens_fn is not None and not callable(prefix_allowed_tokens_fn):
            raise rejection(TypeError, "prefix_allowed_tokens_fn must be a function of a row's number and its ids.")
        custom_criteria = _callables("stopping_criteria", stopping_criteria)
        runner = find_runner()
        runtime = runner.runtime
        if getattr(settings, "use_mtp", None) and runner.options.draft != "mtp":
            raise unsupported("use_mtp on this model", "Load it with draft='mtp', and every call then drafts so.")
        ids = input_ids if inputs is None else inputs
        keeps_cache = cache is not None or bool(keywords.get("use_cache") and settings.return_dict_in_generate)
        job = make_job(
            settings, runtime.prompter, ids, mask, custom_criteria, runner.device, read_past(cache), keeps_cache
        )
        processors = Processors(job, _callables("logits_processor", logits_processor), prefix_allowed_tokens_fn)
        criteria = Criteria(job, custom_criteria, tokenizer)
        if settings.num_beams == 1:
            runner.choose_draft(assistant_model, lookup=bool(assisted))
        if streamer is not None:
            streamer.put(torch.from_numpy(job.batch.ids.copy()))
        with torch.no_grad(), runner.sparing_the_cores():
            if settings.num_beams > 1:
                output, past = search_beams(runtime, job, processors, criteria)
            else:
                if slow := beyond_engine(job, processors.options):
                    warn(
                        f"Because of {' and '.join(slow)}, Python chooses each token and the model waits for it, with "
                        "no drafts. bad_words_ids, suppress_tokens and the usual sampling options cost no such wait."
                    )
                output, past = generate_rows(runtime, job, processors if slow else None, criteria, streamer)
    except BaseException:
        # Or a thread that is reading the streamer would wait for ever.
        with suppress(Exception):
            if streamer is not None:
                streamer.end()
        raise
    if keeps_cache:
        output[CACHE_FIELD] = write_past(cache, past, runtime.checkpoint.spec)
    elif settings.return_dict_in_generate and settings.use_cache is not False:
        hide_cache_in(output, write_past(None, past, runtime.checkpoint.spec))
    if streamer is not None:
        streamer.end()
    if output.sequences.shape[1] - job.batch.width == job.room < job.wanted_tokens:
        context, cure = runtime.prompter.context, runtime.prompter.context_cure
        warn(f"Generation stopped at the end of the context, {context} tokens. Ask for fewer tokens{cure}.")
    return output if settings.return_dict_in_generate else output.sequences


def _callables(name: str, given: Any) -> list[Any]:
    if given is None:
        return []
    if not isinstance(given, list | tuple) or not all(map(callable, given)):
        raise rejection(TypeError, str(checks.refuse(name, given, "a list of callables")))
    return list(given)

"""Calling the model: the logits at every new position, the loss, the hidden states and the cache."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput, CausalLMOutputWithPast

from unstall.api.runtime import Runtime
from unstall.core import checks
from unstall.core.errors import ArgumentError
from unstall.engine.sequence import Claim, Request
from unstall.hf.batch import Batch, read_batch
from unstall.hf.continuing import check_positions, read_continuation
from unstall.hf.past import CACHE_NAMES, Past, can_hold_past, hide_cache_in, read_past, take_cache, weakly, write_past
from unstall.hf.rejections import unsupported
from unstall.hf.settings import check_inputs
from unstall.hf.versions import CACHE_FIELD
from unstall.ir.spec import ModelSpec

IGNORED_LABEL = -100


@dataclass
class _Row:
    """What the engine gave for one row's new tokens."""

    logits: list[Any] = field(default_factory=list)
    hidden: list[tuple[np.ndarray, ...]] = field(default_factory=list)  # in chunks of positions


def forward(
    runtime: Runtime,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    position_ids: torch.Tensor | None = None,
    *,
    labels: torch.Tensor | None = None,
    logits_to_keep: int = 0,
    return_dict: bool | None = None,
    use_cache: bool | None = None,
    cache_position: torch.Tensor | None = None,
    output_hidden_states: bool | None = None,
    **others: Any,
) -> Any:
    """The logits and hidden states are float32, and zero at padding."""
    # A loop that starts with past_key_values=None will go on, though it has asked for no larger output.
    goes_on = bool(use_cache) or any(name in others for name in CACHE_NAMES)
    cache = take_cache(others)
    check_inputs(others)
    if input_ids is None:
        raise ArgumentError("The model needs input_ids.")
    spec, vocabulary = runtime.checkpoint.spec, runtime.prompter.vocabulary
    asked_for_cache = bool(use_cache) or cache is not None
    if past := read_past(cache):
        cached, new = read_continuation(past, input_ids, attention_mask, vocabulary)
        whole = cached.followed_by(new)
    elif cache is None or can_hold_past(cache):
        whole = new = read_batch(input_ids, attention_mask, vocabulary, empty_rows=goes_on)
    else:
        raise unsupported(f"a {type(cache).__name__} as past_key_values", "Pass a DynamicCache(), or use_cache=True.")
    check_positions(whole, whole.width - new.width, position_ids, cache_position)
    last = checks.whole_number("logits_to_keep", logits_to_keep, 0)
    kept = new.columns(slice(-last, None)) if 0 < last < new.width else new
    prompts = whole.prompts()
    runtime.prompter.room_after(max(prompts, key=len), least=0)

    followed = past.claims if past else (None,) * whole.rows
    claims, requests = list(followed), {}
    depths = tuple(range(len(spec.layers) + 1)) if output_hidden_states else ()
    for row, (prompt, fed, scored) in enumerate(zip(prompts, new.lengths(), kept.lengths(), strict=True)):
        if fed:
            claims[row] = Claim() if goes_on else None
            requests[row] = Request(
                prompt,
                1,
                keep_logits=True,
                score_prompt=scored > 1,
                score_from=len(prompt) - scored,
                depths=depths,
                hidden_from=len(prompt) - fed,
                claim=weakly(claims[row]),
                follows=weakly(followed[row]),
            )
    rows = _run(runtime, requests)

    logits = _logits(rows, kept, vocabulary)
    fields: dict[str, Any] = {"loss": None if labels is None else _loss(logits, labels), "logits": logits}
    if depths:
        fields["hidden_states"] = _hidden_states(rows, new, spec)
    # Only now, so that a call that fails leaves the cache as it was.
    if asked_for_cache or use_cache is None:
        cache = write_past(cache, Past(whole, tuple(claims)), spec)
    if asked_for_cache:
        output: Any = CausalLMOutputWithPast(**fields, **{CACHE_FIELD: cache})
    else:
        output = CausalLMOutput(**fields)
        hide_cache_in(output, cache)
    return output.to_tuple() if return_dict is False else output


def _run(runtime: Runtime, requests: dict[int, Request]) -> dict[int, _Row]:
    with runtime.submission(every_token=False) as submission:
        rows = {sequence: _Row() for sequence in submission.start(requests.values())}
        for events in submission.bursts():
            for event in events:
                assert event.drawn
                if event.drawn.hidden is None:
                    rows[event.sequence].logits.append(event.drawn.logits)
                else:
                    rows[event.sequence].hidden.append(event.drawn.hidden)
    return dict(zip(requests, rows.values(), strict=True))


def _logits(rows: dict[int, _Row], kept: Batch, vocabulary: int) -> torch.Tensor:
    if sum(kept.lengths()) == kept.real.size:
        return kept.stack([one for row in rows.values() for one in row.logits], kept.ids.shape)
    logits = torch.zeros(kept.rows, kept.width, vocabulary, dtype=torch.float32, device=kept.device)
    for index, row in rows.items():
        if kept.real[index].any():
            logits[index, kept.tensor(kept.real[index])] = kept.stack(row.logits)
    return logits


def _hidden_states(rows: dict[int, _Row], new: Batch, spec: ModelSpec) -> tuple[torch.Tensor, ...]:
    states = []
    for depth, width in enumerate([*[spec.width] * len(spec.layers), spec.embedding.width or spec.width]):
        state = np.zeros((new.rows, new.width, width), np.float32)
        for index, row in rows.items():
            state[index, new.real[index]] = np.concatenate([chunk[depth] for chunk in row.hidden])
        states.append(torch.from_numpy(state).to(new.device))
    return tuple(states)


def _loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    if not isinstance(labels, torch.Tensor):
        raise checks.refuse("labels", labels, "a tensor")
    if labels.shape != logits.shape[:2]:
        raise ArgumentError(f"labels must have the shape {tuple(logits.shape[:2])}, not {tuple(labels.shape)}.")
    targets = labels[:, 1:].to(logits.device).flatten()
    checks.token_ids("labels", targets[targets != IGNORED_LABEL], logits.shape[2])
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets, ignore_index=IGNORED_LABEL)

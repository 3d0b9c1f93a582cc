"""transformers' logits processors for a job, in transformers' order.

They are built for every call, so that their own checks reject what they always did. They run only for beams, and when
one of them is beyond the engine's sampler.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf

from unstall.core import checks
from unstall.hf.job import GenerateCall, token_list
from unstall.hf.rejections import checked_by_transformers

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


class ProcessorStage(NamedTuple):
    option: str  # the argument that asked for it
    processor: Processor


class Processors:
    def __init__(self, job: GenerateCall, custom: list[Processor], allowed_tokens: Any) -> None:
        self._job = job
        with checked_by_transformers():
            built_in = list(_constraints(job, allowed_tokens))
            closing = [*(_warpers(job) if job.settings.do_sample else ()), *_finishers(job)]
        # One of the caller's takes the place of a built-in one of the very same class.
        by_class = {type(processor): ProcessorStage("logits_processor", processor) for processor in reversed(custom)}
        stages = [by_class.get(type(stage.processor), stage) for stage in built_in]
        placed = {id(stage.processor) for stage in stages}
        stages += [ProcessorStage("logits_processor", processor) for processor in custom if id(processor) not in placed]
        self._stages = stages + closing

    @property
    def options(self) -> list[str]:
        return list(dict.fromkeys(stage.option for stage in self._stages))

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for option, processor in self._stages:
            scores = processor(self._unpadded(ids) if option == "repetition_penalty" else ids, scores)
        return scores

    def _unpadded(self, ids: torch.Tensor) -> torch.Tensor:
        """Padding is not penalised: it turns into one of the row's real tokens, which counts once anyway."""
        batch = self._job.batch
        if batch.real.all():
            return ids
        first = np.take_along_axis(batch.ids, batch.real.argmax(1)[:, None], 1)
        return torch.cat([batch.tensor(np.where(batch.real, batch.ids, first)), ids[:, batch.width :]], 1)


def _constraints(job: GenerateCall, allowed_tokens: Any) -> Iterator[ProcessorStage]:
    settings, batch, ends = job.settings, job.batch, job.end_tokens
    copies = max(settings.num_beams, settings.num_return_sequences)

    def prompts() -> torch.Tensor:
        return batch.tensor(batch.ids[::copies])

    if settings.sequence_bias is not None:
        yield ProcessorStage("sequence_bias", hf.SequenceBiasLogitsProcessor(settings.sequence_bias))
        _check_ids("sequence_bias", [token for tokens in sequence_biases(job) for token in tokens], job)
    if (penalty := settings.encoder_repetition_penalty) not in (None, 1):
        yield ProcessorStage(
            "encoder_repetition_penalty", hf.EncoderRepetitionPenaltyLogitsProcessor(penalty, prompts())
        )
    if settings.repetition_penalty not in (None, 1):
        yield ProcessorStage("repetition_penalty", hf.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
    if (size := settings.no_repeat_ngram_size or 0) > 0:
        yield ProcessorStage("no_repeat_ngram_size", hf.NoRepeatNGramLogitsProcessor(size))
    if (size := settings.encoder_no_repeat_ngram_size or 0) > 0:
        yield ProcessorStage("encoder_no_repeat_ngram_size", hf.EncoderNoRepeatNGramLogitsProcessor(size, prompts()))
    if settings.bad_words_ids is not None:
        yield ProcessorStage("bad_words_ids", hf.NoBadWordsLogitsProcessor(settings.bad_words_ids, ends or None))
        _check_ids("bad_words_ids", [token for word in settings.bad_words_ids for token in word], job)
    if job.min_new_tokens and ends:
        yield ProcessorStage(
            "min_new_tokens", hf.MinLengthLogitsProcessor(batch.width + job.min_new_tokens, ends, batch.device)
        )
    if allowed_tokens is not None:
        yield ProcessorStage("prefix_allowed_tokens_fn", hf.PrefixConstrainedLogitsProcessor(allowed_tokens, copies))
    if (token := settings.forced_bos_token_id) is not None and batch.width == 1:
        _check_ids("forced_bos_token_id", token, job)
        yield ProcessorStage("forced_bos_token_id", hf.ForcedBOSTokenLogitsProcessor(token))
    if (token := settings.forced_eos_token_id) is not None:
        _check_ids("forced_eos_token_id", token, job)
        length = batch.width + job.new_tokens
        yield ProcessorStage("forced_eos_token_id", hf.ForcedEOSTokenLogitsProcessor(length, token, batch.device))
    if settings.remove_invalid_values:
        yield ProcessorStage("remove_invalid_values", hf.InfNanRemoveLogitsProcessor())
    if (decay := settings.exponential_decay_length_penalty) is not None:
        yield ProcessorStage(
            "exponential_decay_length_penalty", hf.ExponentialDecayLengthPenalty(decay, ends, batch.width)
        )
    if tokens := token_list("suppress_tokens", settings.suppress_tokens):
        yield ProcessorStage("suppress_tokens", hf.SuppressTokensLogitsProcessor(tokens, batch.device))
    if tokens := token_list("begin_suppress_tokens", settings.begin_suppress_tokens):
        start = batch.width + (batch.width == 1 and settings.forced_bos_token_id is not None)
        yield ProcessorStage(
            "begin_suppress_tokens", hf.SuppressTokensAtBeginLogitsProcessor(tokens, start, batch.device)
        )


def _warpers(job: GenerateCall) -> Iterator[ProcessorStage]:
    settings = job.settings
    # A beam needs one way to go on besides each way to end.
    keep = {"min_tokens_to_keep": 1 if settings.num_beams == 1 else max(2, len(job.end_tokens) + 1)}
    if settings.temperature not in (None, 1):
        yield ProcessorStage("temperature", hf.TemperatureLogitsWarper(settings.temperature))
    if settings.top_h is not None:
        yield ProcessorStage("top_h", hf.TopHLogitsWarper(settings.top_h))
    if settings.top_k not in (None, 0):
        yield ProcessorStage("top_k", hf.TopKLogitsWarper(settings.top_k, **keep))
    if settings.top_p is not None and settings.top_p < 1:
        yield ProcessorStage("top_p", hf.TopPLogitsWarper(settings.top_p, **keep))
    if settings.min_p is not None:
        yield ProcessorStage("min_p", hf.MinPLogitsWarper(settings.min_p, **keep))
    if settings.typical_p is not None and settings.typical_p < 1:
        yield ProcessorStage("typical_p", hf.TypicalLogitsWarper(settings.typical_p, **keep))
    if 0 < (settings.epsilon_cutoff or 0) < 1:
        yield ProcessorStage("epsilon_cutoff", hf.EpsilonLogitsWarper(settings.epsilon_cutoff, **keep))
    if 0 < (settings.eta_cutoff or 0) < 1:
        yield ProcessorStage("eta_cutoff", hf.EtaLogitsWarper(settings.eta_cutoff, device=job.batch.device, **keep))


def _finishers(job: GenerateCall) -> Iterator[ProcessorStage]:
    if (watermark := job.settings.watermarking_config) is not None:
        yield ProcessorStage("watermarking_config", watermark.construct_processor(job.vocabulary, job.batch.device))
    if job.settings.renormalize_logits:
        yield ProcessorStage("renormalize_logits", hf.LogitNormalization())


def sequence_biases(job: GenerateCall) -> dict[tuple[int, ...], float]:
    """`sequence_bias` comes as a dict or as a list of pairs."""
    given = job.settings.sequence_bias or {}
    return {tuple(tokens): bias for tokens, bias in (given.items() if isinstance(given, dict) else given)}


def _check_ids(name: str, tokens: Any, job: GenerateCall) -> None:
    checks.token_ids(name, token_list(name, tokens), job.vocabulary)

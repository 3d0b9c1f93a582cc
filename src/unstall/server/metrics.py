"""What /metrics reports."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from unstall.core.results import Timings
from unstall.engine.loop import Loop

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, loop: Loop, in_progress: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()  # its own, as the process may hold other apps and models

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"unstall_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"unstall_{name}", text, buckets=_SECONDS, registry=registry)

        def gauge(name: str, text: str, read: Callable[[], float]) -> None:
            Gauge(f"unstall_{name}", text, registry=registry).set_function(read)

        limits = loop.backend.limits
        self.requests = counter("requests", "POST requests. 499: the client left or stalled.", "route", "status")
        self._prompt = counter("prompt_tokens", "Tokens in prompts.")
        self._cached = counter("cached_tokens", "Of those, tokens that the prefix cache supplied.")
        self._generated = counter("generated_tokens", "Tokens in finished completions.")
        self._drafted = counter("drafted_tokens", "Tokens that speculation guessed.")
        self._accepted = counter("accepted_tokens", "Of those, guesses that held.")
        self._first_token = histogram("first_token_seconds", "Until a completion's first token, queueing included.")
        self._total = histogram("completion_seconds", "Until its last token.")
        gauge("completions_in_progress", "Waiting, running or being sent.", in_progress)
        gauge("sequences", "Waiting or running on the model, from any caller.", lambda: len(loop.scheduler.sequences))
        gauge(
            "kv_cache_held_tokens",
            "The part of the KV cache that sequences hold.",
            lambda: loop.scheduler.cache.held_tokens,
        )
        gauge("kv_cache_tokens", "The KV cache's size.", lambda: limits.pages * limits.page_size)

    def count_prompts(self, tokens: int, cached_tokens: int) -> None:
        self._prompt.inc(tokens)
        self._cached.inc(cached_tokens)

    def finished(self, timings: Timings, first_of_prompt: bool) -> None:
        if first_of_prompt:
            self.count_prompts(timings.prompt_tokens, timings.cached_tokens)
        self._generated.inc(timings.new_tokens)
        self._drafted.inc(timings.drafted_tokens)
        self._accepted.inc(timings.accepted_tokens)
        self._first_token.observe(timings.first_token_seconds)
        self._total.observe(timings.total_seconds)

"""unstall, through its public interface but for `fill_reply_memory`."""

import time
from importlib.metadata import PackageNotFoundError, version

import unstall


class Engine:
    def __init__(self, path, precision, threads, draft=None, prefix_cache=False):
        width = {"quantize": precision} if precision.startswith("int") else {"dtype": precision}
        width = {} if path.endswith(".gguf") else width
        options = {"backend": "native", **width}
        if precision == "int4-torch":
            options = {"backend": "torch", "quantize": "int4", "dtype": "float32"}
        self.model = unstall.load(
            path, device="cpu", threads=threads, draft=draft, prefix_cache=prefix_cache, **options
        )

    def about(self):
        placement = self.model.placement
        kernels = ", ".join(sorted({part.kernels for part in placement.parts}))
        try:
            release = version("unstall")
        except PackageNotFoundError:
            release = "from source"
        return {"version": f"{release}; kernels: {kernels}", "weight_bytes": placement.weight_bytes}

    def source(self):
        return unstall.__file__

    def generate(self, ids, count):
        return self.resume([], ids, count)

    def resume(self, prefix, ids, count):
        start = time.perf_counter()
        timings = self.model.generate(prefix + ids, max_new_tokens=count, ignore_eos=True, temperature=0).timings
        seconds = time.perf_counter() - start
        if timings.new_tokens != count or timings.cached_tokens > len(prefix):
            raise RuntimeError(f"asked for {count} tokens after {len(ids)} fresh ones and got {timings}")
        # The call's own overhead, which its timings leave out, is charged to the prompt.
        return seconds - (timings.total_seconds - timings.first_token_seconds), seconds

    def generate_batch(self, ids, count):
        start = time.perf_counter()
        batch = self.model.generate_batch(
            [[token] for token in ids], max_new_tokens=count, ignore_eos=True, temperature=0
        )
        seconds = time.perf_counter() - start
        if any(len(completion.token_ids) != count for completion in batch):
            raise RuntimeError("a sequence ended early")
        return seconds

    def chat(self, requests, **options):
        completions = [self.model.generate(**request, **options) for request in requests]
        timings = [completion.timings for completion in completions]
        tokens, seconds = sum(one.new_tokens for one in timings), sum(one.total_seconds for one in timings)
        return {
            "tokens": [list(completion.token_ids) for completion in completions],
            "decode": (tokens - len(timings)) / (seconds - sum(one.first_token_seconds for one in timings)),
            "overall": tokens / seconds,
            "drafted": sum(one.drafted_tokens for one in timings),
            "accepted": sum(one.accepted_tokens for one in timings),
        }

    def forget(self):
        self.model.release_memory()

    def fill_reply_memory(self):
        """As after hours of use, which would take as long to generate. Python's help pages stand in for the replies."""
        from pydoc_data.topics import topics

        from unstall.model import runtime_of

        tokens = self.model.tokenize(" ".join(" ".join(topics.values()).split()))
        runtime_of(self.model).loop.speculation.lookup.remember(list(tokens))

    def tokenize(self, text):
        return list(self.model.tokenize(text))

    def logits(self, ids):
        return self.model.logits(ids)

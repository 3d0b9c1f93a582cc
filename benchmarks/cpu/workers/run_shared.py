"""unstall as a library inside a server: many threads on one model, and a chat that goes on."""

import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.cpu.workers import run_unstall


class Engine(run_unstall.Engine):
    def call_from_threads(self, prompts, count, threads):
        start = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda ids: self.generate(ids, count), prompts))
        return time.perf_counter() - start

    def two_turns(self, text, tokens, turn):
        """The seconds to each turn's first token, template and tokenizer included, and the first prompt's length."""
        words, system = text.split() * 8, {"role": "system", "content": f"This is conversation {turn}."}

        def opening(length):
            return [system, {"role": "user", "content": " ".join(words[:length]) + "\n\nSummarise this."}]

        length = tokens
        while length > 1 and (excess := len(self.model.tokenize(opening(length))) - tokens) > 0:
            length -= max(1, excess // 2)
        first, reply, timings = self._reply(opening(length))
        follow_up = [{"role": "assistant", "content": reply}, {"role": "user", "content": "Why does that matter?"}]
        second, _, later = self._reply(opening(length) + follow_up)
        return {"first": first, "second": second, "tokens": timings.prompt_tokens, "cached": later.cached_tokens}

    def _reply(self, messages):
        start = time.perf_counter()
        stream = self.model.stream(messages, max_new_tokens=32, temperature=0)
        chunks = [next(stream)]
        seconds = time.perf_counter() - start
        chunks += stream
        return seconds, "".join(chunk.text for chunk in chunks), chunks[-1].timings

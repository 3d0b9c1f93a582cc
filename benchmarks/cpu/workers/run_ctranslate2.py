"""CTranslate2's generator."""

import json
from pathlib import Path

import ctranslate2
import numpy as np

from benchmarks.cpu.workers import Stopwatch


class Engine:
    def __init__(self, path, precision, threads):
        self.folder = Path(path)
        self.generator = ctranslate2.Generator(path, compute_type=precision, intra_threads=threads)
        self.vocabulary = json.loads((self.folder / "vocabulary.json").read_text(encoding="utf-8"))

    def about(self):
        return {"version": ctranslate2.__version__, "weight_bytes": (self.folder / "model.bin").stat().st_size}

    def generate(self, ids, count):
        watch = Stopwatch()
        self.generator.generate_batch(
            [[self.vocabulary[token] for token in ids]],
            max_length=count,
            end_token=[],
            include_prompt_in_result=False,  # otherwise it takes the prompt one token at a time
            callback=lambda _step: bool(watch.token()),
        )
        return watch.read(count)

    def logits(self, ids):
        return np.array(self.generator.forward_batch([ids]))[0]

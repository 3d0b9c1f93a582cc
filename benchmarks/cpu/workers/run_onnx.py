"""ONNX Runtime GenAI."""

import json
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

from benchmarks.cpu.workers import Stopwatch


class Engine:
    def __init__(self, path, precision, threads):
        self.folder, self.precision = Path(path), precision
        config = genai.Config(path)
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
        self.model = genai.Model(config)

    def about(self):
        model = json.loads((self.folder / "genai_config.json").read_text())["model"]
        # At 8 bits its builder keeps a float32 embedding beside the head, even when asked to share them.
        unread = 4 * model["vocab_size"] * model["decoder"]["hidden_size"] if self.precision == "int8" else 0
        size = (self.folder / "model.onnx.data").stat().st_size
        return {"version": genai.__version__, "weight_bytes": size, "unread_bytes": unread}

    def generate(self, ids, count):
        generator = self._generator(len(ids) + count)
        watch = Stopwatch()
        generator.append_tokens(ids)
        for _ in range(count):
            generator.generate_next_token()
            watch.token()
        return watch.read(count)

    def logits(self, ids):
        """A token at a time, as the model is exported to compute only its last row of logits."""
        generator, rows = self._generator(len(ids) + 1), []
        for token in ids:
            generator.append_tokens([token])
            rows.append(np.array(generator.get_logits()).reshape(-1))
        return np.stack(rows)

    def _generator(self, length):
        params = genai.GeneratorParams(self.model)
        params.set_search_options(max_length=length, min_length=length, do_sample=False)
        return genai.Generator(self.model, params)

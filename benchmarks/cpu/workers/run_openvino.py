"""OpenVINO GenAI."""

from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai

from benchmarks.cpu.workers import Stopwatch


class Streamer(genai.StreamerBase):
    def __init__(self):
        super().__init__()
        self.watch = Stopwatch()

    def write(self, _token):
        self.watch.token()
        return genai.StreamingStatus.RUNNING

    def end(self):
        pass


class Engine:
    def __init__(self, path, precision, threads):
        self.folder = Path(path)
        self.settings = {"INFERENCE_NUM_THREADS": threads}
        # Paged attention reads a prompt faster than its other back end, SDPA, and decodes as fast.
        self.pipeline = genai.LLMPipeline(path, "CPU", ATTENTION_BACKEND="PA", **self.settings)

    def about(self):
        return {"version": genai.__version__, "weight_bytes": (self.folder / "openvino_model.bin").stat().st_size}

    def generate(self, ids, count):
        config = genai.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        self.pipeline.generate(openvino.Tensor(np.array([ids], np.int64)), config, streamer := Streamer())
        return streamer.watch.read(count)

    def logits(self, ids):
        """From the runtime under the pipeline, which gives none itself."""
        model = openvino.Core().compile_model(self.folder / "openvino_model.xml", "CPU", self.settings)
        prompt = np.array([ids], np.int64)
        inputs = {
            "input_ids": prompt,
            "attention_mask": np.ones_like(prompt),
            "position_ids": np.arange(len(ids))[None],
            "beam_idx": np.zeros(1, np.int32),
        }
        return model.create_infer_request().infer({port: inputs[port.any_name] for port in model.inputs})["logits"][0]

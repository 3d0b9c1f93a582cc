"""Mean KL divergence of an engine's next-token distribution from that of transformers in float32."""

import hashlib
import inspect
import json
import shlex
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.cpu.bench import Bench, Contender
from benchmarks.cpu.prepare import checkpoint
from benchmarks.cpu.worker import Worker

REFERENCE = Contender("transformers", "float32")
TOKENS = 512  # of each text


def texts() -> dict[str, str]:
    prose = (Path(__file__).parent / "texts" / "prose.txt").read_text(encoding="utf-8")
    return {"prose": prose, "code": inspect.getsource(shlex.shlex)}


def mean_divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    """KL(reference || logits) in nats, averaged over the rows."""

    def log_softmax(row: np.ndarray) -> np.ndarray:
        shifted = row.astype(np.float64) - row.max()
        return shifted - np.log(np.exp(shifted).sum())

    pairs = zip(map(log_softmax, reference), map(log_softmax, logits), strict=True)
    return float(np.mean([np.exp(p) @ (p - q) for p, q in pairs]))


class Quality:
    """The reference's logits and the peers' scores are kept, as their versions are pinned. Ours is never kept."""

    def __init__(self, bench: Bench, model: str) -> None:
        from tokenizers import Tokenizer

        self._bench, self._model = bench, model
        tokenizer = Tokenizer.from_file(str(checkpoint(model) / "tokenizer.json"))
        self._texts = {name: tokenizer.encode(text).ids[: bench.tokens(TOKENS)] for name, text in texts().items()}
        # Engines round differently on different instruction sets.
        key = hashlib.sha256(json.dumps([self._texts, bench.report.processor]).encode()).hexdigest()[:12]
        self._folder = bench.peers.folder / "quality" / f"{model}-{key}"
        self._folder.mkdir(parents=True, exist_ok=True)

    def known(self, contender: Contender) -> dict[str, float] | None:
        file = self._score_file(contender)
        return json.loads(file.read_text()) if file.exists() else None

    def measure(self, contender: Contender, worker: Worker) -> dict[str, float]:
        """The divergence on each text."""
        if scores := self.known(contender):
            return scores
        self._make_reference()
        scores = {}
        with tempfile.TemporaryDirectory(dir=self._folder) as scratch:
            for name, ids in self._texts.items():
                worker.call("save_logits", ids=ids, file=(file := f"{scratch}/{name}.npy"))
                pair = (np.load(path, mmap_mode="r") for path in (self._folder / f"{name}.npy", file))
                scores[name] = mean_divergence(*pair)
        if contender.engine != "unstall":
            self._score_file(contender).write_text(json.dumps(scores))
        return scores

    def _score_file(self, contender: Contender) -> Path:
        return self._folder / f"{contender.engine}-{contender.precision}.json"

    def _make_reference(self) -> None:
        if all((self._folder / f"{name}.npy").exists() for name in self._texts):
            return
        with self._bench.start(self._model, REFERENCE) as worker:
            for name, ids in self._texts.items():
                worker.call("save_logits", ids=ids, file=str(partial := self._folder / "partial.npy"))
                partial.rename(self._folder / f"{name}.npy")

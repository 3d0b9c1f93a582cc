"""llama.cpp through its C interface, as llama-bench drives it: none of llama-cpp-python's sampling is timed."""

import ctypes
import os
import time

import llama_cpp as llama
import numpy as np

from benchmarks.cpu.workers import Stopwatch

BATCH = 2048  # llama.cpp's own default; it splits this into runs of 512


class Engine:
    def __init__(self, path, precision, threads):
        llama.llama_backend_init()
        self.model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
        if not self.model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self.vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.model))
        self.threads = threads
        self.batch = llama.llama_batch_init(BATCH, 0, 1)
        self.context = self.settings = None

    def about(self):
        features = llama.llama_print_system_info().decode().strip(" |")
        return {
            "version": f"from llama-cpp-python {llama.__version__}; {features}",
            "weight_bytes": llama.llama_model_size(self.model),
        }

    def generate(self, ids, count, flash=True):
        self._empty_context(len(ids) + count, flash)
        return self._continue(0, ids, count)

    def resume(self, prefix, ids, count, state, flash=True):
        """Continues after `prefix`, whose keys and values are computed once and kept in the file `state`."""
        self._empty_context(len(prefix) + len(ids) + count, flash)
        file, tokens = f"{state}-{'flash' if flash else 'plain'}", (llama.llama_token * len(prefix))(*prefix)
        if not os.path.exists(file):
            self._decode([(token, position, 0) for position, token in enumerate(prefix)])
            if llama.llama_state_seq_save_file(self.context, f"{file}.partial".encode(), 0, tokens, len(prefix)):
                os.replace(f"{file}.partial", file)
        else:
            length = ctypes.c_size_t()
            llama.llama_state_seq_load_file(self.context, file.encode(), 0, tokens, len(prefix), ctypes.byref(length))
            if tokens[: length.value] != prefix:
                raise RuntimeError(f"{file} does not hold this prefix; delete it")
        return self._continue(len(prefix), ids, count)

    def generate_batch(self, ids, count, flash=True, unified=False):
        self._empty_context(count, flash, len(ids), unified)
        start = time.perf_counter()
        for position in range(count):
            ids = self._decode([(token, position, n) for n, token in enumerate(ids)], len(ids)).argmax(1).tolist()
        return time.perf_counter() - start

    def tokenize(self, text):
        """With the BOS that the file asks for, and with special tokens read from the text."""
        content, vocabulary = text.encode(), llama.llama_model_get_vocab(self.model)
        ids = (llama.llama_token * (len(content) + 2))()
        return ids[: llama.llama_tokenize(vocabulary, content, len(content), ids, len(ids), True, True)]

    def logits(self, ids, flash=False):
        self._empty_context(len(ids), flash)  # flash is the less exact of its two kinds of attention
        return self._decode([(token, position, 0) for position, token in enumerate(ids)], len(ids)).copy()

    def _continue(self, start, ids, count):
        watch = Stopwatch()
        for _ in range(count):
            logits = self._decode([(token, position, 0) for position, token in enumerate(ids, start)])
            start, ids = start + len(ids), [int(logits.argmax())]
            watch.token()
        return watch.read(count)

    def _decode(self, rows, outputs=1):
        """Runs rows of (token, position, sequence) and returns the logits of the last `outputs` of them."""
        batch = self.batch
        if outputs > (len(rows) - 1) % BATCH + 1:
            raise ValueError(f"only the last batch of up to {BATCH} tokens gives logits")
        for first in range(0, len(rows), BATCH):
            batch.n_tokens = min(BATCH, len(rows) - first)
            for n, row in enumerate(rows[first : first + BATCH]):
                batch.token[n], batch.pos[n], batch.seq_id[n][0] = row
                batch.n_seq_id[n], batch.logits[n] = 1, first + n >= len(rows) - outputs
            if status := llama.llama_decode(self.context, batch):
                raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits(self.context), (outputs, self.vocabulary))

    def _empty_context(self, tokens, flash, sequences=1, unified=False):
        """Only one context lives at a time, no larger than the job, so that trying settings costs it no memory."""
        settings = (-(-tokens // 256) * 256 * sequences, flash, sequences, unified)
        if settings != self.settings:
            if self.context:
                llama.llama_free(self.context)
            params = llama.llama_context_default_params()
            params.n_ctx, params.flash_attn_type, params.n_seq_max, params.kv_unified = self.settings = settings
            params.n_batch, params.n_threads, params.n_threads_batch = BATCH, self.threads, self.threads
            self.context = llama.llama_init_from_model(self.model, params)
            self._decode([(0, 0, 0)])  # a new context's first step allocates
        llama.llama_memory_clear(llama.llama_get_memory(self.context), False)

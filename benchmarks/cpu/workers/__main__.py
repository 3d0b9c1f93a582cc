"""Holds one engine and answers a line of JSON with a line of JSON. It sleeps on standard input between calls."""

import importlib
import json
import os
import sys

import numpy as np


def serve(module: str) -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # engines print, from C++ too
    engine = None
    for line in sys.stdin:
        method, arguments = json.loads(line)
        result = None
        if method == "load":
            engine = importlib.import_module(module).Engine(**arguments)
        elif method == "save_logits":
            file = arguments.pop("file")
            np.save(file, np.asarray(engine.logits(**arguments), np.float32))
        else:
            result = getattr(engine, method)(**arguments)
        print(json.dumps(result), file=replies)


serve(sys.argv[1])

#!/usr/bin/env python3
"""Takes the options of llama.cpp's two benchmarks, refuses any other, and reports one token a second."""

import argparse
import json
import sys

batched = sys.argv[0].endswith("batched-bench")
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("-m", type=argparse.FileType("rb"))
numbers = ("-npp", "-ntg", "-c") if batched else ("-p", "-n", "-d", "-r", "-ncmoe")
others = ("-npl", "--output-format") if batched else ("-lm", "-ctk", "-ctv", "-o")
for option in (*numbers, *others, "-t", "-ngl", "-fa", "-ub"):
    parser.add_argument(option, type=int if option in numbers else str)
for flag in ("--kv-unified", "--no-kv-unified") if batched else ("--list-devices",):
    parser.add_argument(flag, action="store_true")
given = parser.parse_args()

if not batched and given.list_devices:
    print("none: this is a stand-in")
elif given.m.read(4) != b"GGUF":
    sys.exit("That is no GGUF file.")
elif batched:
    for sequences in map(int, given.npl.split(",")):
        if sequences * (given.npp + given.ntg) <= given.c:
            print(json.dumps({"pp": given.npp, "tg": given.ntg, "pl": sequences, "t": sequences * given.ntg}))
else:
    for prompt, new in ((given.p, 0), (0, given.n)):
        if prompt or new:
            print(json.dumps({"gpu_info": "", "n_prompt": prompt, "n_gen": new, "avg_ts": 1.0}))

"""Checkpoints that a quantiser wrote: GPTQ, AWQ, FP8, NVFP4, compressed-tensors and bitsandbytes.

Each module's own tensors decide how it is read. The config says only what they cannot, and what to expect of them.
"""

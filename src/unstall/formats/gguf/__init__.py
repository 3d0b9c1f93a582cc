"""llama.cpp's GGUF files, and PowerInfer's variant of them: config, tokenizer and weights in one file."""

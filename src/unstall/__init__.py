"""Language-model inference at the hardware's limit."""

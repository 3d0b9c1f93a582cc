"""A checkpoint's files: finding them, downloading them, and reading their tensors lazily. None of them is run."""

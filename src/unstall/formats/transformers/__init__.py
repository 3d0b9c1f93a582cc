"""Folders and hub repositories as transformers and PEFT save them."""

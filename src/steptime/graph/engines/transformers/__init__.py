"""Hugging Face transformers: a training loop with peft, and generate()."""

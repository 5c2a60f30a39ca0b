"""Models in GGUF files. Only the header is read."""

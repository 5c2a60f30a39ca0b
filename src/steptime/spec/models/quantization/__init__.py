"""Quantised checkpoints: which format each weight is stored in, and its bytes."""

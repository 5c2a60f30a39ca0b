"""Runs a user's PyTorch code on tensors that have no data, and prices what it would launch."""

"""Reads the training configs of fine-tuning tools, one module a tool."""

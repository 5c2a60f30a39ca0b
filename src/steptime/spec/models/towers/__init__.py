"""The vision towers of multimodal models, each read from the outer config with transformers' defaults."""

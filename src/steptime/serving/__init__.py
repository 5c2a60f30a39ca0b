"""A step-level simulation of a loaded server. It knows nothing of models or devices, only how long steps take."""

"""Each kind of block, written once. The engine says which of its kernels are fused."""

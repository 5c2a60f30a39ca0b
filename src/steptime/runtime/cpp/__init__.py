"""The `cpp` backend: AVX2 kernels for the native engine on a CPU, compiled on first use."""

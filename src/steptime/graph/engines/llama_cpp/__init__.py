"""llama.cpp, which Ollama and LM Studio also run, on CUDA, Metal, ROCm, Vulkan and the CPU."""

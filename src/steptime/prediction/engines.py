"""The host's part in generation. Priors describe today's engines; an older one is a host with larger constants."""

from steptime.spec.constant import Constant


def _server(engine: str) -> tuple[Constant, ...]:
    """Today's servers schedule a step while the previous one runs, so little of their work makes the GPU wait."""
    return (
        Constant(f"{engine}_step_us", "us", 1200, 0.8, "host", "Scheduling a decode step, beside the GPU's work."),
        Constant(f"{engine}_gap_us", "us", 120, 1.0, "host", "The GPU's wait between two decode steps."),
        Constant(f"{engine}_broadcast_us", "us", 80, 1.2, "host", "The further wait to hand a step to several GPUs."),
        Constant(f"{engine}_sequence_us", "us", 4, 1.2, "host", "The further wait for each running request."),
        Constant(f"{engine}_context_us", "us", 0.5, 1.5, "host", "The further wait for each 1,000 tokens they hold."),
        Constant(f"{engine}_layer_us", "us", 350, 0.5, "host", "Launching one layer of a prefill pass."),
        Constant(f"{engine}_experts_us", "us", 600, 0.6, "host", "The further time to launch a layer of experts."),
        Constant(f"{engine}_arrival_us", "us", 5000, 0.6, "host", "From a batch's arrival to its first pass."),
        Constant(f"{engine}_request_us", "us", 300, 0.8, "host", "Admitting one request."),
    )


CONSTANTS = (
    *_server("vllm"),
    *_server("sglang"),
    # Kernel benchmarks replay one kernel with warm caches. This prior is what a real step's mix of kernels adds, fitted
    # to the vLLM and SGLang servers in aiconfigurator's silicon sample.
    Constant("graph_kernel_us", "us", 1.5, 0.7, "host", "For each kernel of a decode step in a CUDA graph."),
    Constant("native_step_us", "us", 60, 0.6, "host", "Replaying the native engine's recorded step."),
    Constant("native_launch_us", "us", 25, 0.5, "host", "Launching one of its kernels from Python."),
    Constant("generate_step_us", "us", 500, 0.5, "host", "One turn of transformers' generate loop, after it syncs."),
    Constant("generate_layer_us", "us", 200, 0.5, "host", "Its Python for each layer, beyond launching kernels."),
    Constant("quantized_linear_us", "us", 60, 0.5, "host", "Python around a quantised linear layer in transformers."),
    Constant("llm_int8_linear_us", "us", 300, 0.5, "host", "The same for LLM.int8(), which waits to find outliers."),
)

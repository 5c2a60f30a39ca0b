"""The constants of servers: what their hosts add to a step, and how their kernels compare with benchmarks."""

from steptime.spec.constant import Constant

_SHARED_CONSTANTS = (
    Constant("server_kernel_us", "us", 0.4, 0.7, "engine", "What a server's mix of kernels adds to each one's time."),
    Constant("server_token_us", "us", 1, 0.7, "engine", "Tokenising one token of a prompt."),
    Constant("server_piece_us", "us", 120, 0.5, "engine", "Launching a layer whose attention alone is not in a graph."),
    Constant("server_serial_us", "us", 15, 0.7, "engine", "Scheduling one request, where steps are not overlapped."),
    # At 2, fp8 experts would be no faster than 16-bit ones. The ceiling keeps half of that gain.
    Constant("server_fp8_experts_ratio", "ratio", 1.1, 0.15, "engine", "What their scales cost fp8 experts.", 1.5),
    Constant("server_latent_ratio", "ratio", 1.1, 0.2, "engine", "What latent attention's kernels cost beyond others."),
    Constant("server_exchange_ratio", "ratio", 0.8, 0.3, "engine", "Servers' own all-to-all kernels against NCCL's."),
    # No AMD kernel was measured. A first model with these costs gave 0.6 of the times of public MI300X servers.
    Constant("server_rocm_ratio", "ratio", 1.7, 0.3, "engine", "Every kernel on AMD, against its datasheet's promise."),
    Constant("kv_handoff_us", "us", 50_000, 0.8, "engine", "Passing a prefilled request to a replica that decodes."),
)


def server_constants(engine: str) -> tuple[Constant, ...]:
    """Today's servers schedule a step while the previous one runs, so little of their work makes the GPU wait."""
    own = (
        Constant("step_us", "us", 1200, 0.8, "engine", "Scheduling a decode step, beside the GPU's work."),
        Constant("gap_us", "us", 120, 1.0, "engine", "The GPU's wait between two steps."),
        Constant("broadcast_us", "us", 80, 1.2, "engine", "The further wait to hand a step to several GPUs."),
        Constant("sequence_us", "us", 4, 1.2, "engine", "The further wait for each running request."),
        Constant("context_us", "us", 0.5, 1.5, "engine", "The further wait for each 1,000 tokens they hold."),
        Constant("layer_us", "us", 350, 0.5, "engine", "Launching one layer of a prefill pass."),
        Constant("experts_us", "us", 600, 0.6, "engine", "The further time to launch a layer of experts."),
        Constant("arrival_us", "us", 5000, 0.8, "engine", "From a request's arrival to the scheduler, and back."),
        Constant("request_us", "us", 300, 0.8, "engine", "Taking in one request, while the next waits."),
        Constant("matmul_ratio", "ratio", 1, 0.08, "engine", "The time of its matmuls against a kernel benchmark's."),
        Constant("experts_ratio", "ratio", 1, 0.12, "engine", "The same for its routed experts."),
        Constant("attention_ratio", "ratio", 1, 0.12, "engine", "The same for its attention."),
        Constant("stream_ratio", "ratio", 1, 0.2, "engine", "The same for its norms and activations."),
        Constant("collective_ratio", "ratio", 1, 0.2, "engine", "The same for its transfers between GPUs."),
    )
    return tuple(constant._replace(name=f"{engine}_{constant.name}") for constant in own) + _SHARED_CONSTANTS

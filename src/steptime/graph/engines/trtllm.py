"""TensorRT-LLM, with its PyTorch backend."""

from steptime.graph.engines.capacity import (
    CUDA_CONTEXT_BYTES,
    GRAPH_BYTES,
    Capacity,
    ServerOptions,
    activation_bytes,
    library_bytes,
    stage_request,
    stage_weight_bytes,
)
from steptime.graph.engines.server import ServerEngine, command_words
from steptime.graph.engines.server_constants import server_constants
from steptime.graph.replica import Replica
from steptime.serving.policy import Policy
from steptime.spec.serve import Serve

# The defaults of trtllm-serve: free_gpu_memory_fraction, max_batch_size, max_num_tokens and tokens_per_block.
_SHARE, _MAX_REQUESTS, _CHUNK, _PAGE_TOKENS = 0.9, 2048, 8192, 32


class Trtllm(ServerEngine):
    name = "trtllm"
    constants = server_constants(name)

    def size_cache(self, replica: Replica, options: ServerOptions) -> Capacity:
        """Its share is of what stays free at the peak of a trial pass."""
        share, chunk = options.memory_utilization or _SHARE, options.max_batch_tokens or _CHUNK
        usable, unmanaged = replica.device.usable_bytes, CUDA_CONTEXT_BYTES + library_bytes(replica)
        weights, activations = stage_weight_bytes(replica), activation_bytes(replica, chunk, sampled_rows=0)
        free = usable - unmanaged - GRAPH_BYTES - weights - activations
        return Capacity(
            request=stage_request(replica),
            share=share,
            chunk=chunk,
            max_requests=options.max_batch or _MAX_REQUESTS,
            page=_PAGE_TOKENS,
            usable_bytes=usable,
            weight_bytes=weights,
            activation_bytes=activations,
            unmanaged_bytes=unmanaged,
            pool_bytes=min(share * free, free),
        )

    def policy(self, options: ServerOptions) -> Policy:
        """GUARANTEED_NO_EVICT, with chunked prefill off unless a prompt needs it."""
        return Policy(cuts_prompts=False, reserved_share=1)

    def launch_command(self, case: Serve) -> list[str]:
        flags = {
            "tp_size": case.gpus // case.pipeline_parallel,
            "pp_size": case.pipeline_parallel if case.pipeline_parallel > 1 else None,
            "ep_size": case.expert_parallel if case.expert_parallel > 1 else None,
            "enable_attention_dp": case.data_parallel > 1,
            "max_seq_len": case.max_len,
            "max_batch_size": case.max_batch,
            "max_num_tokens": case.max_batch_tokens,
            "enable_chunked_prefill": bool(case.trace) or 2 * case.prompt > (case.max_batch_tokens or _CHUNK),
            "free_gpu_memory_fraction": case.memory_utilization,
            "kv_cache_dtype": "fp8" if case.kv_dtype == "fp8" else None,
        }
        return ["trtllm-serve", self.checkpoint(case), *command_words(flags)]


ENGINE = Trtllm()

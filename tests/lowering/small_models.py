"""Small models whose sizes all differ, and their weights counted from the papers that define them."""

LAYERS, HIDDEN, HEADS, KV_HEADS, HEAD_DIM, MLP, VOCAB = 3, 512, 8, 2, 64, 1536, 8192
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "intermediate_size": MLP,
    "vocab_size": VOCAB,
    "tie_word_embeddings": False,
}
QUERY_WIDTH, KV_WIDTH = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
#: One layer's q, k, v and o projections, and its gate, up and down projections.
ATTENTION_WEIGHTS = HIDDEN * (QUERY_WIDTH + 2 * KV_WIDTH) + QUERY_WIDTH * HIDDEN
MLP_WEIGHTS = 3 * HIDDEN * MLP
#: The matrices of all layers.
LAYER_WEIGHTS = LAYERS * (ATTENTION_WEIGHTS + MLP_WEIGHTS)
HEAD_WEIGHTS = VOCAB * HIDDEN
#: With two norms a layer.
LAYER_PARAMS = LAYER_WEIGHTS + LAYERS * 2 * HIDDEN
#: The embedding, the final norm and the LM head.
OUTER_PARAMS = 2 * HEAD_WEIGHTS + HIDDEN
PARAMS = LAYER_PARAMS + OUTER_PARAMS

WINDOW = 96
SLIDING = LLAMA | {"model_type": "mistral", "sliding_window": WINDOW}

EXPERTS, ACTIVE = 8, 2
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": EXPERTS, "num_experts_per_tok": ACTIVE}

# DeepSeek-V2, section 2.1. Every layer's MLP is dense, which leaves latent attention as the only difference.
Q_RANK, KV_RANK, NOPE_DIM, ROPE_DIM, V_DIM = 192, 128, 48, 16, 32
LATENT = {name: value for name, value in LLAMA.items() if name != "head_dim"} | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": HEADS,
    "q_lora_rank": Q_RANK,
    "kv_lora_rank": KV_RANK,
    "qk_nope_head_dim": NOPE_DIM,
    "qk_rope_head_dim": ROPE_DIM,
    "v_head_dim": V_DIM,
    "first_k_dense_replace": LAYERS,
    "n_routed_experts": EXPERTS,
    "num_experts_per_tok": ACTIVE,
    "n_shared_experts": 1,
    "moe_intermediate_size": 256,
}
KV_UP_WEIGHTS = KV_RANK * HEADS * (NOPE_DIM + V_DIM)
LATENT_WEIGHTS = (
    HIDDEN * Q_RANK
    + Q_RANK * HEADS * (NOPE_DIM + ROPE_DIM)
    + HIDDEN * (KV_RANK + ROPE_DIM)
    + KV_UP_WEIGHTS
    + HEADS * V_DIM * HIDDEN
)

# Gated DeltaNet in every layer. Each value head keeps a state of KEY_DIM by VALUE_DIM.
KEY_HEADS, VALUE_HEADS, KEY_DIM, VALUE_DIM = 2, 4, 32, 48
RECURRENT = LLAMA | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention"] * LAYERS,
    "linear_num_key_heads": KEY_HEADS,
    "linear_num_value_heads": VALUE_HEADS,
    "linear_key_head_dim": KEY_DIM,
    "linear_value_head_dim": VALUE_DIM,
    "linear_conv_kernel_dim": 4,
}
STATE_VALUES = VALUE_HEADS * KEY_DIM * VALUE_DIM
#: Queries and keys, values and their output gate, two scalar gates a head, and the output projection.
RECURRENT_WEIGHTS = HIDDEN * (2 * KEY_HEADS * KEY_DIM + 2 * VALUE_HEADS * VALUE_DIM + 2 * VALUE_HEADS) + (
    VALUE_HEADS * VALUE_DIM * HIDDEN
)


def keys_seen(first, last, window=None):
    """Keys that the queries at positions `first` to `last`, counted from 1, see under a causal mask."""
    return sum(min(position, window or position) for position in range(first, last + 1))


def attention_flops(pairs):
    """A query-key pair costs a dot product for its score and a multiply-add of the value, in every head and layer."""
    return LAYERS * HEADS * pairs * (2 * HEAD_DIM + 2 * HEAD_DIM)

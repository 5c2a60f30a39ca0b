"""The training graph against real transformers and peft models."""

from collections import Counter

import pytest

from steptime import Train
from steptime.graph.batch import Batch
from steptime.graph.weights import linear_modules
from steptime.graph.workloads.train.run import training_run
from steptime.ops.gemm import Gemm
from steptime.prediction.job import prepare

DENSE = ["llama", "mistral", "qwen2", "qwen3", "phi3", "granite", "gemma2", "gemma3_text", "gpt2", "gpt_bigcode"]
SPARSE = ["mixtral", "qwen3_moe", "minimax_m2", "gpt_oss", "deepseek_v2", "deepseek_v3", "deepseek_v32", "glm_moe_dsa"]
# Their routers keep a few more small tensors than the graph lists.
APPROXIMATE = ["llama4_text", "gemma4_text"]
# Without fused kernels, which need a GPU, transformers runs their scans as other operators than the graph assumes.
RECURRENT = ["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"]
# On a CPU, dropout takes another attention kernel and keeps a wider mask than on a GPU.
NO_DROPOUT = {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0}
VARIANTS = {
    "full": {},
    "eager": {"attention": "eager"},
    "autocast": {"precision": "amp-bf16"},
    "lora": {"method": "lora", "lora_rank": 8},
}


def small_case(config_file, family, **fields):
    attention = "eager" if family in ("gemma2", "gpt_oss") else "sdpa"
    model = config_file(family, **NO_DROPOUT if family in ("gpt2", "gpt_bigcode") else {})
    shape = {"batch": 3, "seq": 50, "phase": "forward-backward", "attention": attention}
    return Train(model=model, device="h100-sxm", **shape | fields)


def run_of(job):
    return training_run(job.case, job.architecture, job.device)


def linear_gemms(job, *, replay_tail=False):
    gemms = Counter()
    for stage in job.graph.stages:
        for op, role, calls in stage.launches if replay_tail or not stage.scaled_by else ():
            if isinstance(op, Gemm) and op.batch == 1 and role != "experts":
                gemms[(*sorted((op.m, op.n)), op.k)] += calls
    return gemms


def saved_bytes(job):
    traced, batch = run_of(job).pass_over(job.case.seq, masked=False), Batch.of(job.case.batch, job.case.seq)
    per_logit = 4 + traced.setup.size * (job.architecture.logits == "softcap")
    return (traced.saved + traced.ends_saved).at(batch) + batch.tokens * job.architecture.vocab * per_logit


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("family", DENSE + SPARSE + APPROXIMATE)
def test_saved_bytes_and_trainable_parameters(oracle, config_file, family, variant):
    if (family, variant) == ("llama4_text", "lora"):
        pytest.skip("peft cannot wrap Llama 4's router, which all-linear includes")
    job = prepare(small_case(config_file, family, **VARIANTS[variant]))
    real = oracle.one_pass(job.case)

    # The graph leaves out what does not grow with the model: token ids, and the rotary tables that layers share.
    assert saved_bytes(job) == pytest.approx(real.saved_bytes, rel=0.05 if family in APPROXIMATE else 0.012)
    assert run_of(job).weights.trainable_params == real.trainable
    if variant != "lora" or family in DENSE:
        assert linear_gemms(job) == real.gemms


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *((family, "full") for family in ("starcoder2", "gemma", "smollm3", "exaone4", "olmo3", "glm4", "lfm2")),
        *((family, "lora") for family in ("qwen2_moe", "glm4_moe", "olmoe", "ernie4_5_moe", "granitemoe", "cohere2")),
        ("mimo_v2_flash", "eager"),
    ],
)
def test_relatives_of_those_families(oracle, config_file, family, variant):
    job = prepare(small_case(config_file, family, **VARIANTS[variant]))
    real = oracle.one_pass(job.case)
    assert saved_bytes(job) == pytest.approx(real.saved_bytes, rel=0.05)
    assert run_of(job).weights.trainable_params == real.trainable


@pytest.mark.parametrize("family", RECURRENT)
def test_projections_of_recurrent_models(oracle, config_file, family):
    job = prepare(small_case(config_file, family))
    assert linear_gemms(job) == oracle.one_pass(job.case).gemms


@pytest.mark.parametrize(
    "fields", [{}, {"precision": "fp32", "method": "lora"}, {"method": "lora", "lora_targets": "q_proj+v_proj"}]
)
def test_one_more_layer_saves_exactly_the_graphs_bytes(oracle, config_file, fields):
    def saved(layers):
        model = config_file("llama", num_hidden_layers=layers, num_key_value_heads=4)
        job = prepare(Train(model=model, device="h100-sxm", batch=3, seq=50, **fields))
        return saved_bytes(job), oracle.one_pass(job.case).saved_bytes

    (graph_2, real_2), (graph_3, real_3) = saved(2), saved(3)
    assert graph_3 - graph_2 == real_3 - real_2


@pytest.mark.parametrize("method", ["full", "lora"])
def test_checkpointing_replays_all_but_the_tail(oracle, config_file, method):
    job = prepare(small_case(config_file, "llama", checkpointing=True, method=method))
    real = oracle.one_pass(job.case).gemms
    assert linear_gemms(job) == real
    assert linear_gemms(job, replay_tail=True).total() == real.total() + 2


WIDE = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 3,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("vocab", "tied", "fields", "moment"),
    [
        (64000, False, {}, "in the loss"),
        (64000, False, {"seq": 128, "optimizer": "adamw"}, "in the optimizer step"),
        (64000, True, {"seq": 128}, "at the end of the backward pass"),
        (64000, True, {"seq": 128, "accumulation": 2}, "at the end of the backward pass"),
        (64000, False, {"precision": "amp-bf16", "checkpointing": True}, "in the loss"),
        (64000, False, {"method": "lora"}, "in the loss"),
        (2000, False, {"seq": 128, "accumulation": 2}, "early in the backward pass"),
        (2000, False, {"checkpointing": True}, "late in the backward pass"),
        (2000, False, {"method": "lora", "checkpointing": True}, "early in the backward pass"),
    ],
)
def test_peak_memory_against_fake_tensors(oracle, config_file, vocab, tied, fields, moment):
    model = config_file("llama", **WIDE, vocab_size=vocab, tie_word_embeddings=tied)
    case = Train(model=model, device="h100-sxm", batch=4, **fields)
    memory = prepare(case).graph.memory
    assert memory.peak_bytes == pytest.approx(oracle.peak_bytes(case), rel=0.04)
    assert memory.moment == moment


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "phi3", "gpt_bigcode"])
def test_peak_memory_of_other_families(oracle, config_file, family):
    changes = WIDE | {"head_dim": 128}
    if family == "gpt_bigcode":
        changes = {
            "n_embd": 2048,
            "n_inner": 8192,
            "n_head": 16,
            "n_positions": 4096,
            "multi_query": False,
        } | NO_DROPOUT
    case = Train(model=config_file(family, **changes, vocab_size=32000), device="h100-sxm", batch=4, seq=1024)
    assert prepare(case).graph.memory.peak_bytes == pytest.approx(oracle.peak_bytes(case), rel=0.04)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_adapters_under_autocast_save_16_bit_inputs(oracle, config_file, dropout):
    case = small_case(config_file, "llama", method="lora", lora_dropout=dropout, autocast=True)
    job, real = prepare(case), oracle.one_pass(case)
    # A CPU keeps dropout's mask in the input's format, where a GPU keeps a byte.
    linears = [
        linear for layer, count in job.architecture.layers for linear in linear_modules(layer) for _ in range(count)
    ]
    masks = 3 * case.batch * case.seq * sum(linear.inputs for linear in linears) * bool(dropout)
    assert saved_bytes(job) + masks == pytest.approx(real.saved_bytes, rel=0.012)
    assert saved_bytes(job) < 0.9 * saved_bytes(prepare(case.replace(autocast=False)))

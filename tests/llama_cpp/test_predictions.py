"""llama.cpp's memory and time, against derivations and the sizes of published files."""

import pytest

import steptime
from steptime import Generate, SteptimeError

GIB = 2**30


def case(model="llama-3.1-8b", device="rtx-4090", **fields):
    return Generate(model=model, device=device, engine="llama.cpp", **fields)


def predict(*arguments, **fields):
    return steptime.predict(case(*arguments, **fields))


def memory(*arguments, **fields):
    return steptime.explain(case(*arguments, **fields)).memory


@pytest.mark.parametrize(
    ("model", "quantization", "tensor_bytes"),
    [
        # As llama-bench prints them, in strix-halo-testing and llama.cpp's own benches.
        ("llama-2-7b", "q4_0", 3_825_065_984),
        ("llama-3.1-8b", "q4_k_m", 4_912_898_304),
        ("llama-3.3-70b", "q4_k_m", 42_512_531_712),
        ("qwen3-32b", "q8_0", 34_811_744_256),
        ("gpt-oss-20b", None, 12_101_070_356),
        ("gpt-oss-120b", "f16", 65_355_994_368),
    ],
)
def test_published_files_have_our_size(model, quantization, tensor_bytes):
    assert predict(model, quantization=quantization).file_bytes == pytest.approx(tensor_bytes, rel=0.005)


def test_the_cache_is_allocated_whole_in_its_type():
    values = 32 * 2 * 8 * 128 * 16384
    assert memory(max_len=16384)["kv_cache"] == 2 * values
    assert memory(max_len=16384 - 255, kv_dtype="q8_0", batch=3)["kv_cache"] == 3 * values * 34 / 32


@pytest.mark.parametrize(("model", "kv_heads", "head_dim"), [("mistral-7b", 8, 128), ("phi-3-mini-4k", 32, 96)])
def test_a_window_that_llama_cpp_ignores_saves_no_cache(model, kv_heads, head_dim):
    assert memory(model, max_len=32768)["kv_cache"] == 32 * 2 * kv_heads * head_dim * 32768 * 2


def test_pooled_keys_grow_with_the_context():
    """21 layers keep a key of 512 and an index of 128 for every 4 tokens, and 20 a key for every 128."""
    short, long = (memory("deepseek-v4-flash", max_len=length)["kv_cache"] for length in (4096, 2**20))
    assert long - short == (2**20 - 4096) * 2 * (21 * (512 + 128) / 4 + 20 * 512 / 128)


def test_a_cache_in_32_bits_takes_twice_as_long_to_read():
    def attention_us(kv_dtype):
        time = steptime.explain(case(prompt=32768, kv_dtype=kv_dtype)).time
        return sum(part.time_us for part in time if (part.stage, part.role) == ("decode", "attention"))

    assert attention_us("f32") / attention_us("f16") == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("device", ["m4-pro-20c", "ryzen-ai-max-395", "ryzen-9-7950x"])
def test_ram_that_is_the_devices_own_memory_is_never_ignored(device):
    """The file takes 42.5 GB."""
    small_gb = 24 if device.startswith("m4") else 32
    assert [predict("llama-3.3-70b", device, ram_gb=size).fits for size in (small_gb, 64)] == [False, True]
    with pytest.raises(SteptimeError, match="must agree"):
        predict(device=device, ram_gb=64, memory_gb=small_gb)


def test_a_rams_transfer_rate_is_not_taken_for_its_bandwidth():
    with pytest.raises(SteptimeError, match=r"looks like MT/s.* 51\.2 GB/s"):
        case(ram_gbps=3200)


def test_a_servers_ram_is_said_to_outrun_the_assumed_cpu():
    warned = [any("desktop's" in line for line in predict(gpu_layers=1, ram_gbps=gbps).warnings) for gbps in (96, 460)]
    assert warned == [False, True]


def test_offloading_moves_bytes_to_the_host_and_loses_none():
    def held(**fields):
        parts = memory("qwen3-30b-a3b", **fields)
        return parts["weights"] + parts["kv_cache"], predict("qwen3-30b-a3b", **fields).metrics["host_memory_bytes"]

    places = [
        held(),
        held(cpu_experts=20),
        held(cpu_experts=48),
        held(gpu_layers=10, cpu_experts=9),
        held(gpu_layers=0),
    ]
    on_gpu = [gpu for gpu, _ in places]
    assert on_gpu == sorted(on_gpu, reverse=True)
    assert on_gpu[-1] == 0
    assert [sum(place) for place in places] == pytest.approx([sum(places[0])] * 5)


def test_the_cpus_layers_decode_at_the_speed_of_its_ram():
    slow, fast = (predict(gpu_layers=1, quantization="q8_0", ram_gbps=gbps, prompt=1) for gbps in (10, 20))
    at_datasheet_ms = 32 * 218e6 * 34 / 32 / 10e6
    assert at_datasheet_ms < slow.tpot_ms < 2 * at_datasheet_ms
    assert slow.tpot_ms / fast.tpot_ms == pytest.approx(2, rel=0.05)


def test_an_offloaded_prompt_copies_the_experts_for_each_ubatch():
    def copying_us(ubatch):
        time = steptime.explain(case("qwen3-30b-a3b", cpu_experts=48, prompt=4096, ubatch=ubatch)).time
        return sum(part.time_us for part in time if part.role == "copy weights")

    assert copying_us(512) / copying_us(4096) == pytest.approx(8, rel=0.01)


def test_more_gpus_add_memory_and_overlap_on_a_long_prompt_but_decode_no_faster():
    one, two, four = (predict("llama-3.3-70b", gpus=gpus, prompt=4096) for gpus in (1, 2, 4))
    assert (one.fits, two.fits, four.fits) == (False, True, True)
    assert one.tpot_ms <= two.tpot_ms <= four.tpot_ms < 1.02 * one.tpot_ms
    assert one.ttft_ms / 2 < two.ttft_ms < 0.9 * one.ttft_ms


def test_a_mac_gives_its_gpu_only_a_share_of_the_memory():
    """The file is 18.6 GB. Metal allows 16 GiB of 24."""
    small, large = (predict("qwen3-30b-a3b", "m4-pro-20c", memory_gb=size) for size in (24, 48))
    assert (small.fits, large.fits) == (False, True)
    assert "lets its GPU use 16.0 GiB of its 24 GB" in small.message
    assert not any("CUDA" in warning for warning in large.warnings)


def test_the_hosts_ram_is_checked_where_it_is_given():
    fields = {"model": "gpt-oss-120b", "cpu_experts": 36}
    assert [predict(**fields, ram_gb=size).fits for size in (32, 64)] == [False, True]
    assert any("free RAM" in warning for warning in predict(**fields).warnings)


def test_depth_slows_both_phases():
    shallow, deep = predict(prompt=512), predict(prompt=32768 + 512, prefix_tokens=32768)
    cache_ms = 32768 * 131072 / 1008e6
    assert cache_ms < deep.tpot_ms - shallow.tpot_ms < 2 * cache_ms
    assert deep.ttft_ms > 1.5 * shallow.ttft_ms


@pytest.mark.parametrize(
    ("device", "backend"),
    [("p40", "cuda"), ("m1-8c", "metal"), ("rx-7900-xtx", "rocm"), ("arc-b580", "vulkan"), ("ryzen-9-7950x", "cpu")],
)
def test_no_backend_beats_its_datasheet(device, backend):
    result = predict("llama-2-7b", device, quantization="q4_0")
    assert result.case.backend == backend
    assert 0.2 < result.tokens_per_s * 3.75 / steptime.devices(device)[0].memory_gbps < 1


def test_an_old_build_has_no_flash_attention_and_a_commit_is_the_newest():
    versions = ("b5000", "b7000", "2241453", "0.12.3")
    assert [predict(engine_version=version).case.attention for version in versions] == ["eager", *["flash"] * 3]


def test_a_publishers_mix_is_a_guess_until_its_size_is_given():
    guessed, sized = predict(quantization="UD-Q4_K_XL"), predict(quantization="q4_k_xl", weights_bytes=5e9)
    assert any("a guess" in warning for warning in guessed.warnings)
    assert (sized.file_bytes, sized.warnings) == (5e9, ())


def test_every_model_in_the_catalogue_is_answered():
    results = steptime.predict_cases(case(model.name, prompt=40, gpu_layers=9) for model in steptime.models())
    assert [result.message for result in results if result.status == "error"] == []


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"backend": "metal"}, "backend on rtx-4090 is cuda, vulkan or cpu"),
        ({"quantization": "int4"}, "nearest quantization is q4_k_m"),
        ({"quantization": "q4_km"}, "Did you mean q4_k_m"),
        ({"quantization": "mxfp4"}, "only experts in mxfp4"),
        ({"kv_dtype": "fp8"}, "nearest kv_dtype is q8_0"),
        ({"kv_dtype": "q8_0", "attention": "eager"}, "needs attention flash"),
        ({"cpu_experts": 4}, "has no experts"),
        ({"backend": "cpu", "gpu_layers": 4}, "uses no GPU"),
        ({"weights_bytes": 4900}, "check the unit"),
    ],
)
def test_what_llama_cpp_cannot_do_is_refused(fields, cause):
    with pytest.raises(SteptimeError, match=cause):
        predict(**fields)


@pytest.mark.parametrize("fields", [{"quantization": "q4_k_m"}, {"kv_dtype": "q8_0"}, {"gpu_layers": 0}])
def test_another_engine_refuses_what_only_llama_cpp_has(fields):
    with pytest.raises(SteptimeError, match=r"is for engine llama.cpp, not vllm"):
        Generate(model="qwen3-8b", **fields)


def test_each_remedy_fits(cli):
    shown = cli("predict generate qwen3-30b-a3b --engine llama.cpp --device rtx-3060").out.partition("would fit with")[
        2
    ]
    remedies = [line.split()[:2] for line in shown.splitlines() if line.startswith("--")]
    assert {"--cpu-experts", "--gpu-layers", "--quantization"} <= {flag for flag, _ in remedies}
    for flag, value in remedies:
        assert predict("qwen3-30b-a3b", "rtx-3060", **{flag[2:].replace("-", "_"): value}).fits

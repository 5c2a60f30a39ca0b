import csv
import os
import re
import tomllib

import pytest
import tomli_w

import steptime
from steptime import Generate, Op, SteptimeError, Train, predict, predict_cases
from steptime.spec import device as device_module
from steptime.spec.device import CATALOGUE, all_devices, device_of, load_device, local_device_path, read_device

OWN = """\
generation = "ada"
fp32_tflops = 90
bf16_tflops = 360
memory_mib = 49140
memory_gbps = 960
sms = 142
l2_mb = 96
"""
# The datasheet table's row for each device, where it is not the device's own name.
ROWS = {
    "a100-sxm-80gb": "a100-sxm-80",
    "a100-pcie-80gb": "a100-pcie-80",
    "a100-sxm-40gb": "a100-40",
    "a100-pcie-40gb": "a100-40",
    "gh200-96gb": "gh200-96",
    "rtx-pro-6000": "rtx-pro-6000-server",
    "v100-pcie-32gb": "v100-pcie",
    "p100-pcie-16gb": "p100-pcie",
    "mi250": "mi250-(one-die),-mi210",
    "mi210": "mi250-(one-die),-mi210",
}
# Where a better source has since replaced a figure of that table.
CORRECTED = {
    "h200-sxm": {"l2_mb": 60, "driver_gib": 0.6},
    "b300": {"memory_gbps": 7750, "fp32_tflops": 80},
    "rtx-2080-ti": {"fp32_tflops": 13.45},
    "p100-pcie-16gb": {"fp32_tflops": 9.34},
    "p4": {"fp32_tflops": 5.44},
}


def test_the_catalogue_matches_the_datasheet_table(shared):
    section = (shared / "data" / "SOURCES.md").read_text().partition("## Datasheet figures")[2]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| ")][1:]
    table = {name.strip().lower().replace(" ", "-"): cells for name, *cells in lines}
    listed = [device for device in all_devices() if ROWS.get(device.name, device.name) in table]
    assert {ROWS.get(device.name, device.name) for device in listed} == table.keys()
    for device in (device for device in listed if device.name not in CORRECTED):
        cells = table[ROWS.get(device.name, device.name)]
        half, fp8, tf32, fp32, gb, gbps, sms, l2, link = (
            [float(number) for number in re.findall(r"\b\d[\d.]*", cell)] or [None] for cell in cells
        )
        assert (device.bf16_tflops is None) == ("fp16" in cells[0] or half == [None]), device.name
        assert (device.bf16_tflops or device.fp16_tflops) == half[0], device.name
        assert (device.fp8_tflops, device.tf32_tflops, device.fp32_tflops) == (fp8[0], tf32[0], fp32[0]), device.name
        assert (device.sms, device.l2_mb) == (sms[0], l2[0]), device.name
        assert device.memory_gbps in gbps, device.name
        assert 0.93 * gb[0] <= device.memory_mib / 1024 <= gb[0], device.name
        assert link == [None] or {device.link_gbps, device.host_link_gbps} & set(link), device.name


@pytest.mark.parametrize(("name", "figures"), CORRECTED.items())
def test_corrected_figures(name, figures):
    assert load_device(name).model_dump(include=set(figures)) == figures


def test_every_device_of_the_public_tables_is_known(shared):
    names = set((shared / "faults" / "setups" / "driver-names.txt").read_text().splitlines())
    for path in (shared / "cases").rglob("*.csv"):
        with path.open() as file:
            names |= {row["device"] for row in csv.DictReader(file) if row.get("device")}
    assert len(names) > 90
    for name in names:
        load_device(name)


def test_every_figure_has_a_source_and_every_estimate_is_listed():
    for device in all_devices():
        _, *sourced = (CATALOGUE / f"{device.name}.toml").read_text().split("\n\n")
        assert all(block.startswith("# ") for block in sourced), device.name
        assert {"fp32_tflops", "memory_mib", "memory_gbps", "l2_mb"} <= tomllib.loads("\n".join(sourced)).keys()
        estimates = tomllib.loads("\n".join(block for block in sourced if block.startswith("# Estimate")))
        assert set(device.estimated) == estimates.keys(), device.name


@pytest.mark.parametrize("name", ["rtx-5070", "NVIDIA GeForce RTX 4060 Ti", "NVIDIA H100 80GB HBM3", "NVIDIA H800"])
def test_a_lookup_reads_few_files(name, monkeypatch):
    opened = []
    monkeypatch.setattr(device_module, "read_device", lambda path: opened.append(path) or read_device(path))
    device_module._read_catalogue.cache_clear()
    device_module._from_catalogue.cache_clear()
    load_device(name)
    assert 1 <= len(opened) <= 5


def test_every_drivers_name_finds_its_own_device():
    for device in all_devices():
        for name in (device.name.upper(), *device.driver_names):
            assert load_device(name).name == device.name


@pytest.mark.parametrize(("name", "suggestion"), [("a100", "a100-sxm-80gb"), ("h100", "h100-pcie"), ("l40z", "l40s")])
def test_an_ambiguous_name_is_never_guessed(name, suggestion):
    with pytest.raises(SteptimeError, match=f"Did you mean.*{suggestion}"):
        load_device(name)


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA H10",
        "NVIDIA A16",
        "L2",
        "Quadro RTX 6000",
        "RTX 3050 Ti Laptop GPU",
        "NVIDIA H100 80GB HBM3 MIG 1g.10gb",
    ],
)
def test_a_slower_namesake_is_offered_nothing(name):
    with pytest.raises(SteptimeError, match="unknown") as caught:
        load_device(name)
    assert "Did you mean" not in str(caught.value)


def test_a_chip_with_several_core_counts_asks_which():
    with pytest.raises(SteptimeError, match=r"Did you mean m4-max-32c or m4-max-40c\?"):
        load_device("Apple M4 Max")
    with pytest.raises(SteptimeError, match=r"Did you mean m1-7c or m1-8c\?"):
        load_device("Apple M1")


def test_the_file_that_an_error_shows_works_once_filled_in(cli, tmp_path):
    reply = cli("predict generate qwen3-0.6b --device", "NVIDIA A16")
    form = reply.err.partition("\n\n")[2]
    path = tmp_path / "my-gpu.toml"
    path.write_text(form.replace('= ""', '= "ampere-gddr"').replace("mib = 0", "mib = 16000").replace("= 0", "= 20"))
    assert predict(Generate(model="qwen3-0.6b", device=str(path))).fits


def test_memory_gb_chooses_a_size():
    case = Generate(model="qwen3-4b", device="rtx-4060-ti", max_len=4096)
    largest, large, small = predict_cases([case, case.replace(memory_gb=16), case.replace(memory_gb=8)])
    # 4.0 billion weights of two bytes are 7.5 GiB.
    assert (largest.fits, large.fits, small.fits) == (True, True, False)
    assert largest.warnings == ("This is rtx-4060-ti with 16 GB; memory_gb chooses 8 or 16.",)
    assert large.warnings == ()
    assert len({device_of(case), device_of(large.case), device_of(small.case)}) == 2
    assert device_of(small.case).name == "rtx-4060-ti"
    with pytest.raises(SteptimeError, match="memory_gb cannot be 12: rtx-4060-ti comes with 8 or 16 GB"):
        predict(case.replace(memory_gb=12))
    with pytest.raises(SteptimeError, match="h100-sxm comes with 80 GB"):
        predict(case.replace(device="h100-sxm", memory_gb=40))


def test_a_size_with_a_narrower_bus_is_slower():
    cases = [Op(op="add", rows=2**14, cols=2**13, device="rtx-3060", memory_gb=size) for size in (12, 8)]
    wide, narrow = predict_cases(cases)
    assert narrow.time_us / wide.time_us == pytest.approx(360 / 240, rel=0.02)


@pytest.mark.parametrize(("name", "asks"), [("NVIDIA GeForce RTX 4060 Ti", True), ("NVIDIA GeForce RTX 4070", False)])
def test_only_an_ambiguous_drivers_name_asks_for_memory_gb(name, asks):
    warnings = predict(Generate(model="qwen3-0.6b", device=name)).warnings
    assert any("set memory_gb" in warning for warning in warnings) == asks


@pytest.mark.parametrize(("name", "size", "metal_mb"), [("m1-8c", 8, 5726.63), ("m2-ultra-76c", 192, 154618.82)])
def test_a_mac_offers_what_metal_reports(name, size, metal_mb):
    device = load_device(name).with_memory(size)
    assert device.usable_bytes == pytest.approx(metal_mb * 1e6, rel=1e-4)
    assert device.gpu_memory_share == pytest.approx(metal_mb * 1e6 / (size * 2**30), rel=1e-4)


@pytest.mark.parametrize(
    ("name", "gpus", "nodes"), [("gh200-96gb", 4, 4), ("gb200", 8, 2), ("gb200", 10, 5), ("h100-sxm", 8, 1)]
)
def test_nodes_follow_the_device(name, gpus, nodes):
    case = Op(op="all_reduce", bytes=2**20, device=name, gpus=gpus)
    assert predict(case).case.node_count == nodes
    assert predict(case.replace(nodes=1)).case.node_count == 1


def test_a_rack_talks_over_nvlink_and_racks_do_not():
    case = Op(op="all_gather", bytes=2**32, device="gb200")
    node, rack, racks = predict_cases([case.replace(gpus=gpus) for gpus in (4, 72, 144)])
    # A gather brings (n - 1) / n of the buffer over each GPU's link.
    assert rack.time_us < 1.1 * node.time_us * (71 / 72) / (3 / 4)
    assert racks.time_us >= rack.time_us
    assert predict(case.replace(device="b200", gpus=72)).time_us > 2 * rack.time_us


def test_every_device_answers_or_refuses_and_never_passes_for_cuda():
    kinds = [Train(model="gpt2", seq=64, precision="fp32"), Generate(model="gpt2", precision="fp16")]
    results = predict_cases(kind.replace(device=device.name) for device in all_devices() for kind in kinds)
    for result in results:
        device = device_of(result.case)
        if result.status == "error":
            assert re.search("has no fp16|GPUs only", result.message), device.name
            continue
        said = " ".join(result.warnings)
        has_no_cuda = device.vendor in ("apple", "intel") or device.generation.startswith("rdna")
        assert ("has no CUDA" in said) == has_no_cuda, device.name
        assert ("are estimates" in said) == bool(device.estimated), device.name


def test_desktops_are_not_silently_given_infiniband():
    case = Op(op="all_reduce", bytes=2**20, gpus=2, nodes=2)
    assert "Ethernet" in predict(case.replace(device="rtx-4090")).warnings[0]
    assert "InfiniBand" in predict(case.replace(device="l40s")).warnings[0]


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(listing, status=0):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\nprintf '{listing}\\n'\nexit {status}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)

    return install


@pytest.mark.parametrize(
    ("listing", "device", "memory_gb"),
    [
        ("NVIDIA H100 80GB HBM3, 81559\nNVIDIA H100 80GB HBM3, 81559", "h100-sxm", None),
        ("NVIDIA GeForce RTX 4060 Ti, 8188", "rtx-4060-ti", 8),
        ("NVIDIA L40S, 49140", "l40s", None),
        ("NVIDIA GB10, [N/A]", "dgx-spark", None),
    ],
)
def test_with_no_device_this_machines_gpu_is_used(cli, nvidia_smi, listing, device, memory_gb):
    nvidia_smi(listing)
    reply = cli("predict generate qwen3-0.6b --format json")
    assert (reply.json[0]["device"], reply.json[0].get("memory_gb")) == (device, memory_gb)
    assert "this machine's GPU" in reply.err


@pytest.mark.parametrize(
    ("listing", "status", "words"),
    [
        ("NVIDIA A16, 15356", 0, "unknown or ambiguous device 'NVIDIA A16'"),
        ("NVIDIA L4, 23034\nTesla T4, 15360", 0, "different GPUs"),
        ("NVIDIA GeForce RTX 4090, 49140", 0, "has 49,140 MiB"),
        ("NVIDIA-SMI has failed, as no driver is loaded", 9, "no device was given"),
    ],
)
def test_this_machines_gpu_is_never_guessed(cli, nvidia_smi, listing, status, words):
    nvidia_smi(listing, status)
    reply = cli("predict generate qwen3-0.6b")
    assert words in reply.err
    assert not reply.out


def test_a_card_calibrated_before_the_catalogue_had_it_keeps_its_name():
    local_device_path().parent.mkdir(parents=True)
    local_device_path().write_text(f'name = "NVIDIA L20"\n{OWN}')
    assert load_device("NVIDIA L20").memory_gbps == 960
    assert load_device("l20").memory_gbps == 864


def test_a_device_survives_being_written_as_this_machines(tmp_path):
    device, path = load_device("rtx-3060"), tmp_path / "device.toml"
    path.write_text(tomli_w.dumps(device.model_dump(exclude_none=True)))
    assert read_device(path) == device


@pytest.mark.parametrize("generation", ["rubin", "cdna5", "ada lovelace"])
def test_an_unknown_generation_is_answered_with_a_warning(tmp_path, generation):
    path = tmp_path / "gpu.toml"
    path.write_text(OWN.replace("ada", generation))
    assert "generic constants" in predict(Generate(model="gpt2", device=str(path))).warnings[0]


def test_a_filter_keeps_devices_with_every_word():
    assert [device.name for device in steptime.devices(filter="Apple M4 max")] == ["m4-max-32c", "m4-max-40c"]
    assert {device.vendor for device in steptime.devices(filter="intel")} == {"intel"}
    with pytest.raises(SteptimeError, match="no device matches 'tpu'"):
        steptime.devices(filter="tpu")


def test_a_users_file(tmp_path):
    path = tmp_path / "rtx-6000-ada.toml"
    path.write_text(OWN.replace("ada", "Ada"), encoding="utf-8-sig")
    device = load_device(str(path))
    assert (device.name, device.peak_flops("bf16"), device.link) == ("rtx-6000-ada", 360e12, "pcie")
    assert device.generation == "ada"
    with pytest.raises(SteptimeError, match="has no fp8 arithmetic; use precision bf16 or fp32"):
        device.peak_flops("fp8")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (OWN.replace("memory_gbps", "memory_gbs"), "Did you mean memory_gbps"),
        (OWN.replace("sms = 142\n", ""), "needs a value for sms"),
        (OWN.replace("= 360", "= 360e12"), "bf16_tflops cannot be"),
        (OWN.replace("= 49140", "= 51527024640"), "memory_mib cannot be"),
        (OWN.replace("= 960", "= 0"), "memory_gbps cannot be 0"),
        (OWN.replace("= 960", "= nan"), "memory_gbps cannot be nan"),
        (OWN.replace("= 960", "= true"), "memory_gbps cannot be True"),
        (OWN.replace("ada", "hoper"), r"Did you mean hopper\?"),
        (OWN.replace("ada", "\uff41\uff44\uff41"), r"Did you mean ada\?"),
        (OWN + "version = 2\n", "upgrade steptime"),
        (OWN + 'version = "1"\n', "version cannot be '1'; write version = 1"),
        ("sms = " + "[" * 2000, "not valid TOML"),
        ("memory: 48", "not valid TOML"),
        (None, "cannot read"),
    ],
    ids=lambda value: value if value and len(value) < 40 else "",
)
def test_a_broken_file_names_its_fault(tmp_path, text, words):
    path = tmp_path / "gpu.toml"
    if text:
        path.write_text(text)
    with pytest.raises(SteptimeError, match=words):
        load_device(str(path))


def test_the_devices_command(cli):
    table = cli("devices").out.splitlines()
    assert len(table) == len(all_devices()) + 1
    assert max(map(len, table)) <= 80
    (row,) = cli("devices --format json", "NVIDIA H100 80GB HBM3").json
    assert (row["name"], row["bf16_tflops"], row["memory_gbps"]) == ("h100-sxm", 989, 3350)

    local_device_path().parent.mkdir(parents=True)
    local_device_path().write_text(f'name = "this-machine"\n{OWN}')
    assert cli("devices --format csv").csv[-1]["name"] == "this-machine"

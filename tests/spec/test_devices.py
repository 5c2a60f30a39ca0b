import re

import pytest

from steptime import SteptimeError
from steptime.spec.device import all_devices, load_device, local_device_path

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


def test_the_catalogue_matches_the_datasheet_table(shared):
    section = (shared / "data" / "SOURCES.md").read_text().partition("## Datasheet figures")[2]
    lines = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("| ")][1:]
    table = {name.strip().lower().replace(" ", "-"): cells for name, *cells in lines}
    assert {ROWS.get(device.name, device.name) for device in all_devices()} == table.keys()
    for device in all_devices():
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


def test_every_drivers_name_finds_its_own_device():
    for device in all_devices():
        for name in (device.name.upper(), *device.driver_names):
            assert load_device(name).name == device.name


@pytest.mark.parametrize(("name", "suggestion"), [("a100", "a100-sxm-80gb"), ("h100", "h100-pcie"), ("l40z", "l40s")])
def test_an_ambiguous_name_is_never_guessed(name, suggestion):
    with pytest.raises(SteptimeError, match=f"Did you mean.*{suggestion}"):
        load_device(name)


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

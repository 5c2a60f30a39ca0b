"""llama.cpp's llama-bench, in any of its tables. A test whose model and device are known becomes a generation."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import PureWindowsPath

from steptime.formats.cells import FLAGS
from steptime.formats.importing import Importing, imported, present
from steptime.formats.table import Row, Table
from steptime.formats.tools.llama_bench_case import generation_case
from steptime.spec.case import Case, Generate
from steptime.spec.errors import SteptimeError
from steptime.spec.result import Result
from steptime.spec.samples import summarise

NAME = "llama-bench"

# A test's name holds these where they leave llama-bench's defaults, so that it is the same in every file.
_DEFAULTS = {
    "n_threads": (),
    "n_gpu_layers": ("99", "999", "-1"),
    "n_cpu_moe": ("0",),
    "n_batch": ("2048",),
    "n_ubatch": ("512",),
    "type_k": ("f16",),
    "type_v": ("f16",),
    "split_mode": ("layer",),
    # 0 is off, and -1 leaves the choice to llama.cpp.
    "flash_attn": ("0",),
    "no_kv_offload": ("0",),
}
_NOT_PRINTED_SETTINGS = ("model", "size", "params", "backend", "test", "t_per_s")
# The printed table's headings, with the names that JSON gives the same settings.
_JSON_NAMES = {
    "model": "model_type", "backend": "backends", "ngl": "n_gpu_layers", "fa": "flash_attn", "sm": "split_mode",
    "ts": "tensor_split", "dev": "devices", "ot": "tensor_buft_overrides", "nkvo": "no_kv_offload",
    "nopo": "no_op_offload", "embd": "embeddings", "fitt": "fit_target",
}  # fmt: skip
_TEST_PARTS = {"pp": "n_prompt", "tg": "n_gen", "d": "n_depth"}
_NOT_SETTINGS = frozenset(
    (
        *("build_commit", "build_number", "cpu_info", "gpu_info", "backends", "test_time"),
        *("avg_ns", "stddev_ns", "avg_ts", "stddev_ts", "samples_ns", "samples_ts"),
    )
)


def recognises(columns: Collection[str]) -> bool:
    return all(name in columns for name in ("avg_ts", "n_prompt", "n_gen")) or _is_markdown(columns)


def _is_markdown(columns: Collection[str]) -> bool:
    return "test" in columns and "t_per_s" in columns


def read(table: Table, importing: Importing) -> Iterator[Result]:
    if _is_markdown(table.columns):
        importing.note_means()
        return importing.each(table, partial(_printed_result, importing))
    return importing.each(table, partial(_result, importing, _swept_settings(table)))


def _printed_result(importing: Importing, row: Row) -> Result:
    """A row of the default Markdown table, which shows only the settings that were given."""
    row.require("model", "test", "t_per_s")
    settings = [f"{key}={row.text(key)}" for key in row.cells if key not in _NOT_PRINTED_SETTINGS]
    label = (row.text("test") or "").replace(" ", "")
    name = " ".join([row.text("model") or "", label, *settings])
    mean, _, deviation = (row.text("t_per_s") or "").partition("\N{PLUS-MINUS SIGN}")
    figures = row.table.nested({"mean": mean, "deviation": deviation}, row.line)
    rate = figures.number("mean")
    metrics = {"tokens_per_s": rate, "tokens_per_s_mean": rate, "tokens_per_s_std": figures.number("deviation")}
    test = {_JSON_NAMES.get(key, key): value for key, value in _settings(row).items()}
    test |= {_TEST_PARTS[part]: tokens for part, tokens in re.findall(r"(pp|tg|d) ?(\d+)", test["test"])}
    case = generation_case(importing, name, test) or importing.case("custom", {"name": name})
    tags = {"built_for": row.text("backend"), "llama_bench_test": label}
    return imported(case, metrics | _phase_time(case, rate), tags)


def _settings(row: Row) -> dict[str, str]:
    settings = present({key: _setting(row, key) for key in row.cells if not key.startswith("samples")})
    return settings | present({key: row.text(key) for key in ("model_filename", "gpu_info", "cpu_info")})


def _phase_time(case: Case, tokens_per_s: float | None) -> dict[str, float]:
    """llama-bench's rate counts a prompt's tokens too, so a generation also gets the time that the rate stands for."""
    if not (isinstance(case, Generate) and tokens_per_s):
        return {}
    if case.new_tokens > 1:
        return {"tpot_ms": 1e3 / tokens_per_s}
    return {"ttft_ms": 1e3 * (case.prompt - case.prefix_tokens) / tokens_per_s}


def _swept_settings(table: Table) -> dict[str, set[str]]:
    """For each name, the other settings in which its tests differ. They would pass for repeats if left out of it."""
    first: dict[str, dict[str, object]] = {}
    swept: dict[str, set[str]] = defaultdict(set)
    for row in table:
        with suppress(SteptimeError):
            name, settings = _name(row), {key: value for key, value in row.cells.items() if key not in _NOT_SETTINGS}
            if not row.fault and first.setdefault(name, settings) != settings:
                swept[name].update(key for key, value in settings.items() if first[name].get(key, value) != value)
    return swept


def _test_label(row: Row) -> str:
    """As the printed table has it, such as pp512@d1024."""
    prompt, generated, depth = row.whole("n_prompt"), row.whole("n_gen"), row.whole("n_depth")
    test = "+".join(f"{part}{tokens}" for part, tokens in (("pp", prompt), ("tg", generated)) if tokens)
    if not test:
        raise SteptimeError("n_prompt and n_gen are both empty or 0")
    return f"{test}@d{depth}" if depth else test


def _name(row: Row) -> str:
    # Either kind of slash may part the folders.
    model = PureWindowsPath(row.text("model_filename") or "").name.removesuffix(".gguf") or row.text("model_type")
    settings = [
        f"{key}={value}" for key, usual in _DEFAULTS.items() if (value := _setting(row, key)) not in (None, *usual)
    ]
    return " ".join([model or "model", _test_label(row), *settings])


def _setting(row: Row, key: str) -> str | None:
    """The same text from JSON, which has true, as from CSV, which has 1."""
    text = row.keyword(key)
    return str(int(FLAGS[text])) if text in FLAGS else text and text.removesuffix(".0")


def _result(importing: Importing, swept: dict[str, set[str]], row: Row) -> Result:
    row.require("avg_ts")
    name = _name(row)
    name = " ".join([name, *(f"{key}={_setting(row, key)}" for key in sorted(swept.get(name, ())))])
    # A machine with several GPUs lists them all, whichever were used.
    gpu = (row.text("gpu_info") or "").partition(",")[0].strip()
    device = gpu if gpu and row.whole("n_gpu_layers") != 0 else row.text("cpu_info")
    samples = present(
        {
            "tokens_per_s": row.numbers("samples_ts", "tokens/s") or None,
            "total_ms": row.numbers("samples_ns", "ns", "ms") or None,
        }
    )
    rate, total_ms = row.number("avg_ts", "tokens/s"), row.number("avg_ns", "ns", "ms")
    if not samples:
        importing.note_means()
    # stddev_ns is left out: llama-bench overflows it on long tests.
    metrics = {
        "tokens_per_s": rate,
        "total_ms": total_ms,
        "tokens_per_s_std": row.number("stddev_ts", "tokens/s"),
        **{key: value for metric, values in samples.items() for key, value in summarise(metric, values).items()},
        "tokens_per_s_mean": rate,
        "total_ms_mean": total_ms,
        "params": row.number("model_n_params", whole=True),
    }
    case = generation_case(importing, name, _settings(row))
    case = case or importing.case("custom", {"name": name, "device": device})
    tags = {"model_type": row.text("model_type"), "built_for": row.text("backends"), "cpu": row.text("cpu_info")}
    return imported(
        case,
        metrics | _phase_time(case, metrics["tokens_per_s"]),
        tags | {"llama_bench_test": _test_label(row)},
        samples=samples,
        commit=row.text("build_commit"),
        timestamp=row.timestamp("test_time"),
        versions=present({"llama_cpp": row.text("build_number")}),
    )

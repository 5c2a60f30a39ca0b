"""A result: a case, its metrics, and where they came from."""

from dataclasses import dataclass, field
from typing import Literal, SupportsIndex, overload

from steptime.spec.case import Case
from steptime.spec.display import Displayed

Source = Literal["predicted", "measured", "imported"]
Status = Literal["ok", "oom", "failed", "error"]
Cell = str | int | float | bool | None

#: The columns of `Result.row()` that are neither fields nor metrics, and the one that `export` adds.
PROVENANCE = frozenset(
    ("status", "fits", "message", "warnings", "basis", "source", "run", "commit", "timestamp", "details")
)
#: The tag that lists, joined by commas, the metrics that a command printed as NaN, infinite or null.
NOT_FINITE_TAG = "not_finite"


class _MetricAttribute:
    """Exposes `result.metrics[name]` as a typed attribute, None when the result lacks it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, result: "Result", owner: type | None = None) -> float | None:
        return None if result is None else result.metrics.get(self.name)


@dataclass(slots=True, repr=False)
class Result(Displayed):
    """One prediction, or one independent run."""

    case: Case
    source: Source
    status: Status = "ok"
    #: Keyed by the names in `spec.metrics`, with their summaries or intervals. A custom case may add its own.
    metrics: dict[str, float] = field(default_factory=dict)
    #: None when it is unknown or undecided.
    fits: bool | None = None
    #: Why the status is not ok.
    message: str = ""
    warnings: tuple[str, ...] = ()
    #: For a prediction, the evidence that it rests on.
    basis: str = ""
    #: Raw timings by metric. They come from one process, so they are not independent runs.
    samples: dict[str, list[float]] = field(default_factory=dict)
    #: Names the command or file that produced the result. A resumed sweep keeps its run.
    run: str | None = None
    commit: str | None = None
    #: ISO 8601, with its offset when that is known.
    timestamp: str | None = None
    #: Of the driver and libraries.
    versions: dict[str, str] = field(default_factory=dict)
    #: Anything else, such as `held_out`.
    tags: dict[str, Cell] = field(default_factory=dict)

    time_us = _MetricAttribute()
    step_ms = _MetricAttribute()
    tokens_per_s = _MetricAttribute()
    ttft_ms = _MetricAttribute()
    tpot_ms = _MetricAttribute()
    total_ms = _MetricAttribute()
    ttft_p50_ms = _MetricAttribute()
    ttft_p99_ms = _MetricAttribute()
    tpot_p50_ms = _MetricAttribute()
    tpot_p99_ms = _MetricAttribute()
    requests_per_s = _MetricAttribute()
    cost_per_million_tokens = _MetricAttribute()
    hours = _MetricAttribute()
    cost = _MetricAttribute()
    params = _MetricAttribute()
    mfu = _MetricAttribute()
    gbps = _MetricAttribute()
    gflops = _MetricAttribute()
    checks_passed = _MetricAttribute()
    checks = _MetricAttribute()
    peak_memory_bytes = _MetricAttribute()
    reserved_memory_bytes = _MetricAttribute()
    file_bytes = _MetricAttribute()
    kv_tokens = _MetricAttribute()
    max_concurrency = _MetricAttribute()

    def interval(self, metric: str) -> tuple[float, float] | None:
        """The 90% interval of a predicted metric."""
        low, high = self.metrics.get(f"{metric}_low"), self.metrics.get(f"{metric}_high")
        return None if low is None or high is None else (low, high)

    def row(self) -> dict[str, Cell]:
        """The flat record that CSV and JSON hold. A tag never hides a field or a metric, nor a metric any column."""
        row: dict[str, Cell] = {**self.case.effective(), "status": self.status, **self._metric_cells()}
        rest: dict[str, Cell] = {
            "fits": self.fits,
            "message": self.message,
            "warnings": " ".join(self.warnings),
            "basis": self.basis,
            "source": self.source,
            "run": self.run,
            "commit": self.commit,
            "timestamp": self.timestamp,
            **{f"{library}_version": version for library, version in self.versions.items()},
        }
        row.update((name, value) for name, value in rest.items() if value is not None and value != "")
        row.update((name, value) for name, value in self.tags.items() if name not in row)
        if self.status == "error" and "kind" in self.tags:
            # The row could not become a case, so it is shown as it was written.
            row["kind"] = self.tags["kind"]
        return row

    def rows(self) -> list[dict[str, Cell]]:
        return [self.row()]

    def _metric_cells(self) -> dict[str, float]:
        """A user's metric that is named like another column, such as `status`, goes under `metric_status`."""
        if self.case.kind not in ("custom", "kernel"):
            return self.metrics
        taken = {*PROVENANCE, *type(self.case).model_fields, *(f"{library}_version" for library in self.versions)}
        if self.case.memory_gb is None:
            taken.remove("memory_gb")
        cells = {}
        for name, value in self.metrics.items():
            column = name
            while column in taken or (column != name and column in self.metrics):
                column = f"metric_{column}"
            cells[column] = value
        return cells


class Results(Displayed, list[Result]):
    """A list of results that shows as a table. `Results(any_results)` makes one."""

    def rows(self) -> list[dict[str, Cell]]:
        return [result.row() for result in self]

    @overload
    def __getitem__(self, index: SupportsIndex) -> Result: ...
    @overload
    def __getitem__(self, index: slice) -> "Results": ...
    def __getitem__(self, index: SupportsIndex | slice) -> "Result | Results":
        return Results(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)


def cell_text(value: object) -> str:
    """A value as a flag or a table spells it, with true and false in lower case."""
    return str(value).lower() if isinstance(value, bool) else str(value)

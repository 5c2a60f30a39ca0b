"""The search among fleets, which tries them in the order of their estimated cost."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import product
from math import ceil, inf

from steptime.planning.request import PlanRequest
from steptime.planning.serving.estimate import MOST_UTILIZATION
from steptime.planning.serving.layouts import ReplicaLayout, layouts_of
from steptime.planning.serving.trials import Trials
from steptime.spec.device import load_device
from steptime.spec.errors import SteptimeError
from steptime.spec.models.load import load_architecture
from steptime.spec.result import Result
from steptime.spec.serve import Serve

MOST_REPLICAS = 10_000
#: Every count up to 50, and then steps of 2%, which is finer than any prediction.
_COUNTS = sorted({*range(1, 51), *(ceil(MOST_REPLICAS / 1.02**step) for step in range(268))})
_SHARED_BY_POOLS = ("device", "engine", "quantization", "kv_dtype", "precision")
# A device is left out past this multiple of a fleet's estimate, if that fleet is well within the limits when idle.
_HOPELESS_COST, _SAFE_EXCESS = 1.5, 0.7
# A layout is tried if it would win with this much more throughput than its estimate.
_ESTIMATE_ALLOWANCE = 1.05
#: The simulated requests after which the search of one weight format stops, once it has found a fleet.
_EFFORT = 10_000
# Past this many replicas for each request in flight, more make nothing faster.
_IDLE_REPLICAS = 4
_FASTER_CHOICES, _FASTER_SHARE = 2, 0.75
# Two pools and a router are worth running only if they cost at most this share of plain replicas.
_DISAGGREGATED_SHARE, _DISAGGREGATED_TRIALS = 0.95, 3
# A fleet that holds less than this share of the rate is bound by its KV transfers, which no estimate covers.
_HOPELESS_SHARE = 0.8


class FleetSearch:
    def __init__(self, trials: Trials, request: PlanRequest, counts: Sequence[int]) -> None:
        self._trials, self._demand, self._given_counts = trials, trials.demand, counts
        self._request, self._fields = request, request.fields
        #: Layouts that might have won, but that the limit on effort left out.
        self.untried = 0

    def promising_layouts(self, starts: Sequence[Serve]) -> list[ReplicaLayout]:
        """Leaves out a device whose arithmetic alone, at its peak, would cost far more than another's whole fleet."""
        layouts: list[ReplicaLayout] = []
        cheapest = inf
        for start in sorted(starts, key=self._cost_at_peak):
            if self._cost_at_peak(start) > _HOPELESS_COST * cheapest:
                break
            own = layouts_of(start, self._request, self._demand, self._trials.search)
            hopeful = (layout for layout in own if not layout.format_rank and self.idle_excess(layout) <= _SAFE_EXCESS)
            cheapest = min((cheapest, *map(self._least_cost, hopeful)))
            layouts += own
        return layouts

    def _cost_at_peak(self, start: Serve) -> float:
        """A token takes two FLOPs for each weight that it meets."""
        device, demand = load_device(start.device), self._demand
        peak_tflops = max(device.fp32_tflops, device.fp16_tflops or 0, device.fp8_tflops or 0)
        flops = 2 * load_architecture(start.model).active_params * (demand.own_tokens + demand.new_tokens)
        return (start.price or 0) * (demand.rate or 0) * flops / (1e12 * peak_tflops)

    def idle_excess(self, layout: ReplicaLayout) -> float:
        """Above 1, even a lone request breaks a limit."""
        return max(
            (layout.estimate.idle_ms[metric] / limit for metric, limit in self._trials.limits.items()), default=0
        )

    def best_of(self, layouts: Sequence[ReplicaLayout]) -> Result | None:
        best: Result | None = None
        start_effort = self._trials.effort
        for layout in self._in_order(layouts):
            if self._least_cost(layout) >= hourly_cost(best):
                break
            if self._trials.effort - start_effort > (_EFFORT if best else 4 * _EFFORT):
                self.untried += 1
            elif cheaper := self._fewest(layout, below_cost=hourly_cost(best)):
                best = self._with_batch_limit(layout, cheaper)
        return self._disaggregated(layouts, _DISAGGREGATED_SHARE * hourly_cost(best)) or best

    def add_alternatives(self, layouts: Sequence[ReplicaLayout], winner: Result) -> None:
        """The most promising fleet on another device, and a few that are much faster."""
        ordered = self._in_order(layouts)
        if other := next((layout for layout in ordered if layout.case.device != winner.case.device), None):
            self._fewest(other, below_cost=winner.metrics["cost_high"])
        time_ms = winner.metrics["total_ms"]
        for _ in range(_FASTER_CHOICES):
            # Its estimate is of an idle replica, so it gets twice the replicas that it would need to keep up.
            wanted_ms = _FASTER_SHARE**2 * time_ms
            quick = (one for one in ordered if one.estimate.idle_ms["total_ms"] < wanted_ms)
            if not (layout := min(quick, key=lambda one: one.hourly * self._count(one, 0.5), default=None)):
                break
            result = self._trials.run(layout, replicas=self._count(layout, 0.5))
            time_ms = min(result.metrics["total_ms"], layout.estimate.idle_ms["total_ms"] / _FASTER_SHARE**2)

    def add_closest(self, layouts: Sequence[ReplicaLayout]) -> None:
        """Shows how near the limits a fleet comes when each replica has about one request at a time."""
        layout = min(layouts, key=lambda one: (round(self.idle_excess(one), 2), self._least_cost(one)))
        replicas = max(
            self._given_counts, default=max(self._counts(layout)[-1] // _IDLE_REPLICAS, self._count(layout, 0.5))
        )
        result = self._trials.run(layout, replicas=replicas)
        if not self._trials.search.fitting:
            most = result.metrics.get("max_requests_per_s", 0)
            raise SteptimeError(
                f"no fleet of {replicas:,} replicas keeps up: those of {layout.case.gpus} x {layout.case.device} hold"
                f" {most:.3g} requests a second, and a plan uses at most {MOST_UTILIZATION:.0%} of that; allow more"
                " replicas or gpus"
            )

    def _in_order(self, layouts: Iterable[ReplicaLayout]) -> list[ReplicaLayout]:
        """Of equally cheap ones, the one with most to spare comes first."""
        return sorted(layouts, key=lambda one: (self._least_cost(one), one.hourly * self._needed(one)))

    def _needed(self, layout: ReplicaLayout, *, decodes_only: bool = False) -> float:
        estimate, rate = layout.estimate, self._demand.rate
        if decodes_only or layout.case.prefill_replicas:
            return rate / estimate.decodes_per_s if rate else self._demand.clients / estimate.decode_batch
        return rate / estimate.requests_per_s if rate else self._demand.clients / estimate.batch

    def _count(self, layout: ReplicaLayout, speed: float = 1) -> int:
        """The replicas needed if they were `speed` times as fast as estimated."""
        counts = self._given_counts or _COUNTS
        return counts[min(bisect_left(counts, self._needed(layout) / speed), len(counts) - 1)]

    def _fleet_cost(self, layout: ReplicaLayout, replicas: int) -> float:
        case = layout.case
        return (replicas * case.gpus + case.prefill_replicas * (case.prefill_gpus or 0)) * (case.price or 0)

    def _least_cost(self, layout: ReplicaLayout) -> float:
        count = self._count(layout, _ESTIMATE_ALLOWANCE)
        return self._fleet_cost(layout, count) if count * _ESTIMATE_ALLOWANCE >= self._needed(layout) else inf

    def _counts(self, layout: ReplicaLayout) -> Sequence[int]:
        if self._given_counts:
            return self._given_counts
        if not (rate := self._demand.rate):
            # Fewer replicas would leave clients waiting for room in the batch.
            return _between(self._count(layout), self._demand.clients)
        idle = _IDLE_REPLICAS * rate * layout.estimate.idle_ms["total_ms"] / 1e3
        return _between(1, idle + _IDLE_REPLICAS)

    def _fewest(self, layout: ReplicaLayout, below_cost: float) -> Result | None:
        counts = self._counts(layout)
        cheaper = bisect_left(counts, below_cost - 1e-9, key=lambda count: self._fleet_cost(layout, count))
        return self._trials.fewest(layout, counts[:cheaper], self._count(layout))

    def _with_batch_limit(self, layout: ReplicaLayout, result: Result) -> Result:
        """Where bursts break a limit on TPOT, a cap on the batch makes them wait instead, and may save replicas."""
        if "max_batch" in self._fields or not {"tpot_ms", "tpot_p99_ms"} & self._trials.limits.keys():
            return result
        if self._fleet_cost(layout, self._count(layout)) >= hourly_cost(result):
            return result
        capped = layout.case.replace(max_batch=ceil(layout.estimate.batch / layout.case.data_parallel))
        return self._fewest(layout._replace(case=capped), below_cost=hourly_cost(result)) or result

    def _disaggregated(self, layouts: Sequence[ReplicaLayout], below_cost: float) -> Result | None:
        """The most promising pair of layouts. Whichever pool breaks its limit grows, for a few trials."""
        rate = self._demand.rate
        if not rate or self._given_counts or "prefill_replicas" in self._fields or self._demand.new_tokens <= 1:
            return None

        def sizes(decode: ReplicaLayout, prefill: ReplicaLayout) -> list[int]:
            return [ceil(self._needed(decode, decodes_only=True)), ceil(rate / prefill.estimate.prefills_per_s)]

        def cost(pair: Sequence[ReplicaLayout], counts: Sequence[int]) -> float:
            return sum(layout.hourly * count for layout, count in zip(pair, counts, strict=True))

        families = defaultdict(list)
        for layout in layouts:
            if layout.device.data_centre:
                families[tuple(getattr(layout.case, name) for name in _SHARED_BY_POOLS)].append(layout)
        pairs = [
            pair
            for family in families.values()
            for pair in product(family, repeat=2)
            if pair[1].case.pipeline_parallel == 1
        ]
        if not (pair := min(pairs, key=lambda pair: cost(pair, sizes(*pair)), default=None)):
            return None
        counts, prefill = sizes(*pair), pair[1].case
        split = {f"prefill_{name}": getattr(prefill, name) for name in ("gpus", "data_parallel", "expert_parallel")}
        for _ in range(_DISAGGREGATED_TRIALS):
            if cost(pair, counts) >= below_cost or sum(counts) > MOST_REPLICAS:
                break
            result = self._trials.run(pair[0], replicas=counts[0], prefill_replicas=counts[1], **split)
            if self._trials.passes(result):
                return result
            if result.metrics.get("max_requests_per_s", inf) < _HOPELESS_SHARE * rate:
                break
            limits = self._trials.limits
            is_decode_slow = any(result.metrics[name] > limits[name] for name in limits if name.startswith("tpot"))
            counts[0 if is_decode_slow else 1] = ceil(1.1 * counts[0 if is_decode_slow else 1])
        return None


def _between(least: int, most: float) -> list[int]:
    return [count for count in _COUNTS if least <= count <= max(least, most)]


def hourly_cost(result: Result | None) -> float:
    return result.metrics["cost"] if result else inf

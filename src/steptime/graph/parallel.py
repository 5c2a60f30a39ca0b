"""How GPUs divide the work, and the collectives among them. `shard.py` has the part of the model that each holds."""

from math import ceil
from typing import Literal, NamedTuple

from steptime.ops.collective import Collective

#: Data, tensor, pipeline, context and expert parallelism; etp and edp are to experts what tp and dp are to the rest.
Axis = Literal["dp", "tp", "pp", "cp", "ep", "etp", "edp"]


class RankGroup(NamedTuple):
    """`ranks` GPUs, each `stride` after the one before."""

    ranks: int
    stride: int
    gpus_per_node: float

    @property
    def spanned_nodes(self) -> int:
        return ceil(self.ranks * self.stride / self.gpus_per_node - 1e-9)

    @property
    def nodes(self) -> int:
        return min(self.ranks, self.spanned_nodes)

    def collective(self, op: str, size_bytes: float, library: str = "nccl") -> Collective:
        # In a send only neighbours talk, and the slowest pair sets the pace.
        ranks, spanned = 2 if op == "send" else self.ranks, self.spanned_nodes
        if spanned > ranks:
            return Collective(op, size_bytes, ranks, ranks, library, spanned_nodes=spanned)
        return Collective(op, size_bytes, ranks, spanned, library)


class Parallelism(NamedTuple):
    """Ranks are numbered as in Megatron-LM: tp varies fastest, then cp, dp and pp.

    Experts regroup the same ranks of a pipeline stage: etp varies fastest, then ep.
    """

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    #: By default experts are split like any MLP, and under expert parallelism they are whole.
    expert_tp: int | None = None
    gpus_per_node: float = 8
    #: Between blocks, each tensor-parallel rank holds only its share of the tokens (Korthikanti et al. 2022).
    sequence_parallel: bool = False

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def etp(self) -> int:
        return self.expert_tp or (self.tp if self.ep == 1 else 1)

    @property
    def token_share(self) -> float:
        """Of a replica's tokens, those that one rank holds between blocks."""
        return 1 / self.tp if self.sequence_parallel else 1

    @property
    def shares_experts(self) -> bool:
        """One set of experts serves the tokens of several replicas, so tokens must travel to them."""
        return self.ep * self.etp > self.tp

    def within_a_pass(self) -> "Parallelism":
        """Without what cannot change a pass's kernels, so that layouts that differ only in that share a trace."""
        if self.shares_experts:
            return self._replace(dp=max(ceil(self.ep * self.etp / (self.tp * self.cp)), 1), pp=1)
        return self._replace(dp=1, pp=1, gpus_per_node=min(self.gpus_per_node, self.tp * self.cp))

    def group(self, axis: Axis) -> RankGroup:
        """The ranks that differ only along `axis`. Context-parallel ranks hold the same weights, so dp has them too."""
        match axis:
            case "tp":
                ranks, stride = self.tp, 1
            case "cp":
                ranks, stride = self.cp, self.tp
            case "dp":
                ranks, stride = self.cp * self.dp, self.tp
            case "pp":
                ranks, stride = self.pp, self.tp * self.cp * self.dp
            case "etp":
                ranks, stride = self.etp, 1
            case "ep":
                ranks, stride = self.ep, self.etp
            case "edp":
                ranks, stride = self.gpus // (self.pp * self.ep * self.etp), self.etp * self.ep
        return RankGroup(ranks, stride, self.gpus_per_node)

    def collective(self, axis: Axis, op: str, size_bytes: float, library: str = "nccl") -> Collective:
        return self.group(axis).collective(op, size_bytes, library)


ONE_GPU = Parallelism()

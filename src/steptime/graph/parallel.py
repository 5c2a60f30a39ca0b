"""How GPUs divide the work, and the collectives among them. `shard.py` has the part of the model that each holds."""

from math import ceil
from typing import Literal, NamedTuple

from steptime.ops.collective import Collective

#: Data, tensor, pipeline, context and expert parallelism; etp splits one expert as tp splits an MLP.
Axis = Literal["dp", "tp", "pp", "cp", "ep", "etp"]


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

    @property
    def gpus(self) -> int:
        return self.dp * self.tp * self.pp * self.cp

    @property
    def etp(self) -> int:
        return self.expert_tp or (self.tp if self.ep == 1 else 1)

    @property
    def shares_experts(self) -> bool:
        """One set of experts serves the tokens of several replicas, so tokens must travel to them."""
        return self.ep * self.etp > self.tp

    def collective(self, axis: Axis, op: str, size_bytes: float, library: str = "nccl") -> Collective:
        """Among the ranks that differ only along `axis`."""
        ranks: int = getattr(self, axis)
        return Collective(op, size_bytes, ranks, self.nodes_spanned(ranks, self._stride(axis)), library)

    def nodes_spanned(self, ranks: int, stride: int) -> int:
        return min(ranks, ceil(ranks * stride / self.gpus_per_node - 1e-9))

    def _stride(self, axis: Axis) -> int:
        """The distance between neighbours along `axis`."""
        match axis:
            case "tp" | "etp":
                return 1
            case "ep":
                return self.etp
            case "cp":
                return self.tp
            case "dp":
                return self.tp * self.cp
            case "pp":
                return self.tp * self.cp * self.dp


ONE_GPU = Parallelism()

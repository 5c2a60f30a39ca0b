"""The kinds of work that have a cost model."""

from steptime.ops.attention import FusedAttention
from steptime.ops.collective import Collective, HostCopy
from steptime.ops.gemm import Gemm
from steptime.ops.ggml import GgmlKernel
from steptime.ops.stream import Stream

Operator = Gemm | FusedAttention | Stream | Collective | HostCopy | GgmlKernel

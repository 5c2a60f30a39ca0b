"""Whether a case fits in its device's memory."""

from typing import NamedTuple


class Verdict(NamedTuple):
    fits: bool
    #: Why it does not.
    message: str
    warnings: tuple[str, ...]
    metrics: dict[str, float]
    #: Bytes by part that the device must hold beyond the peak of the tensors.
    overhead: dict[str, float]
    #: It fits, but by too little to recommend.
    narrow: bool = False

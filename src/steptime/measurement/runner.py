"""Measures one case in a process that serves nothing else. A sweep calls it in a fresh child, on each rank."""

import os

import torch

from steptime.measurement.engines.registry import RUNNERS
from steptime.measurement.environment import torch_device
from steptime.measurement.operators import measure_op
from steptime.measurement.timer import Rule
from steptime.measurement.trainers.registry import TRAINERS
from steptime.spec.case import Generate, Op, Train
from steptime.spec.result import Result


def measure_case(case: Train | Generate | Op, rule: Rule, real_weights: bool = False) -> Result:
    """`case` is localised and supported. Running out of memory raises."""
    if isinstance(case, Op):
        result = measure_op(case, rule)
    else:
        if isinstance(case, Train):
            result = TRAINERS[case.engine].measure(case, rule, real_weights)
        else:
            result = RUNNERS[case.engine].measure(case, rule, real_weights)
        result.tags["weights"] = "real" if real_weights else "random"
    result.tags["process"] = os.getpid()
    if torch_device() == "cpu":
        result.tags["threads"] = torch.get_num_threads()
    return result

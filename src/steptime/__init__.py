"""Predict, measure and track the time, memory and cost of LLM workloads.

Names load on first use, so that importing steptime costs nothing and predicting never loads torch.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from steptime.spec.version import __version__ as __version__

if TYPE_CHECKING:
    from steptime.api.calibrate import calibrate
    from steptime.api.compare import compare, measure_commits
    from steptime.api.devices import devices
    from steptime.api.diagnose import diagnose
    from steptime.api.evaluate import evaluate
    from steptime.api.export import export
    from steptime.api.from_config import read_config
    from steptime.api.history import history
    from steptime.api.import_ import import_results
    from steptime.api.measure import measure
    from steptime.api.measure_command import measure_command
    from steptime.api.measure_serve import measure_serve
    from steptime.api.models import ModelSummary, model_families, models
    from steptime.api.plan import plan
    from steptime.api.predict import explain, predict, predict_cases, predict_table, remedies
    from steptime.api.predict_script import predict_script, predict_step
    from steptime.api.report import report
    from steptime.api.run import run
    from steptime.api.runnable import runnable_models
    from steptime.api.trace import trace
    from steptime.calibration.evaluate import Evaluation
    from steptime.calibration.fit import Calibration
    from steptime.callback import SteptimeCallback
    from steptime.diagnosis.findings import Diagnosis
    from steptime.dryrun.pricing import DryRun
    from steptime.spec.case import Custom, Generate, Op, Serve, Train
    from steptime.spec.device import Device
    from steptime.spec.errors import SteptimeError
    from steptime.spec.fields import expand
    from steptime.spec.result import Result, Results
    from steptime.tracking.comparison import Comparison

__all__ = [
    "Calibration",
    "Comparison",
    "Custom",
    "Device",
    "Diagnosis",
    "DryRun",
    "Evaluation",
    "Generate",
    "ModelSummary",
    "Op",
    "Result",
    "Results",
    "Serve",
    "SteptimeCallback",
    "SteptimeError",
    "Train",
    "calibrate",
    "compare",
    "devices",
    "diagnose",
    "evaluate",
    "expand",
    "explain",
    "export",
    "history",
    "import_results",
    "measure",
    "measure_command",
    "measure_commits",
    "measure_serve",
    "model_families",
    "models",
    "plan",
    "predict",
    "predict_cases",
    "predict_script",
    "predict_step",
    "predict_table",
    "read_config",
    "remedies",
    "report",
    "run",
    "runnable_models",
    "trace",
]

_HOMES = {
    "calibrate": "api.calibrate",
    "evaluate": "api.evaluate",
    "Calibration": "calibration.fit",
    "Evaluation": "calibration.evaluate",
    "expand": "spec.fields",
    "explain": "api.predict",
    "predict": "api.predict",
    "predict_cases": "api.predict",
    "predict_script": "api.predict_script",
    "predict_step": "api.predict_script",
    "diagnose": "api.diagnose",
    "Diagnosis": "diagnosis.findings",
    "DryRun": "dryrun.pricing",
    "predict_table": "api.predict",
    "remedies": "api.predict",
    "Device": "spec.device",
    "ModelSummary": "api.models",
    "devices": "api.devices",
    "model_families": "api.models",
    "models": "api.models",
    "Custom": "spec.case",
    "Generate": "spec.case",
    "Op": "spec.case",
    "Result": "spec.result",
    "Results": "spec.result",
    "Serve": "spec.serve",
    "SteptimeCallback": "callback",
    "SteptimeError": "spec.errors",
    "Train": "spec.case",
    "plan": "api.plan",
    "read_config": "api.from_config",
    "compare": "api.compare",
    "measure_commits": "api.compare",
    "export": "api.export",
    "import_results": "api.import_",
    "history": "api.history",
    "measure": "api.measure",
    "measure_command": "api.measure_command",
    "measure_serve": "api.measure_serve",
    "Comparison": "tracking.comparison",
    "run": "api.run",
    "runnable_models": "api.runnable",
    "trace": "api.trace",
    "report": "api.report",
}


def _can_measure() -> bool:
    try:
        return all(map(find_spec, ("torch", "transformers", "accelerate", "psutil")))
    except (ImportError, ValueError):
        return False


# `from steptime import *` loads every name in `__all__`, and the callback's base class comes from transformers.
if not _can_measure():
    __all__.remove("SteptimeCallback")


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'steptime' has no attribute {name!r}")
    return getattr(import_module(f"steptime.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

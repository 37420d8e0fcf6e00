"""The measurer that the keys point to."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from lungdet.detector.weights import file_sha256
from lungdet.devices import choose_device
from lungdet.key_values import OFF, ON
from lungdet.measurement.findings import FindingMeasurer, unmeasured
from lungdet.measurement.measurer import load_measurer
from lungdet.measurement.weights import SHIPPED
from lungdet.records import Measurement
from lungdet.settings import check_value

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedMeasurer:
    """A measurer, and what a run needs to know about it."""

    measure: Callable[..., Sequence[Measurement]]
    origin: dict[str, Any] = field(default_factory=dict)  # for run.json
    patients: Collection[str] = ()  # hashes of those that it was trained on
    rule: Any = None  # for the type of an outline that the user drew
    lung_nodules_only: bool = False  # weights that the user has named apply to every class
    thread_safe: bool = True


def make_measurer(weights: str | bool = True, device: str | torch.device = "auto") -> LoadedMeasurer | None:
    """The network that outlines and measures findings, or None if it is turned off.

    Args:
        weights: As the key `measurement`: True, False, "shipped" or a file.
        device: See `choose_device`.
    """
    name = check_value("measurement", weights)
    if name == OFF:
        return None
    path = SHIPPED if name in (ON, "shipped") else Path(name).expanduser()
    if name == ON and not path.exists():  # detection can do without
        log.warning("%s is missing, so nothing is measured. Restore it, or give --measurement False.", path)
        return _not_measuring("Not measured: the shipped measurement weights are missing.", "missing")
    measurer = load_measurer(path, choose_device(device))
    log.info("Measurement weights: %s.", path)
    origin = {"measurement": path.name, "measurement_sha256": file_sha256(path)}
    return LoadedMeasurer(measurer.measure, origin, measurer.patients, measurer.rule, lung_nodules_only=name == ON)


def finding_measurer(measurer: Any, domain: str) -> FindingMeasurer:
    """The shipped network has seen only lung nodules, so it measures other lesions only if the user names it."""
    if domain != "lung_nodules" and getattr(measurer, "lung_nodules_only", False):
        measurer = _not_measuring("Not measured: not a lung nodule. See --measurement.", "off")
    return FindingMeasurer(measurer, in_chest=domain != "other")


def _not_measuring(note: str, origin: str) -> LoadedMeasurer:
    return LoadedMeasurer(lambda scan, boxes, **_: unmeasured(len(boxes), note), {"measurement": origin})


def measurement_origin(measuring: FindingMeasurer | None) -> dict[str, Any]:
    """Which measurer was used, for run.json."""
    measurer = measuring and measuring.measurer
    if isinstance(measurer, LoadedMeasurer):
        return measurer.origin
    return {"measurement": "off" if measurer is None else type(measurer).__name__}

"""The measurer that the keys point to."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from lungdet.devices import choose_device
from lungdet.errors import LungdetError
from lungdet.inference.pipeline import Pipeline
from lungdet.key_values import OFF, ON
from lungdet.measurement.findings import FindingMeasurer, unmeasured
from lungdet.measurement.measurer import load_measurer
from lungdet.measurement.weights import SHIPPED
from lungdet.model.weights import file_sha256
from lungdet.records import Measurement
from lungdet.settings import Settings, check_value

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedMeasurer:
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
        note = "Not measured: the shipped measurement weights are missing."
        return LoadedMeasurer(lambda scan, boxes, **_: unmeasured(len(boxes), note), {"measurement": "missing"})
    measurer = load_measurer(path, choose_device(device))
    log.info("Measurement weights: %s.", path)
    origin = {"measurement": path.name, "measurement_sha256": file_sha256(path)}
    return LoadedMeasurer(measurer.measure, origin, measurer.patients, measurer.rule, lung_nodules_only=name == ON)


def with_measuring(pipeline: Pipeline, settings: Settings, config: "BundleConfig | None") -> Pipeline:
    """For results that a user reads. Where a config has no `measurer`, as in version 0.1.0, the keys give one."""
    measuring = pipeline.measuring
    if measuring is None:
        is_off = config is not None and config.uses("measurer")
        measuring = FindingMeasurer(None if is_off else make_measurer(settings.measurement, settings.device))
    if (domain := pipeline.network.recipe.domain) != "lung_nodules":
        measuring = FindingMeasurer(_for_other_lesions(measuring.measurer, settings), in_chest=domain == "chest")
    return pipeline.refreshed(measuring=measuring, threshold=settings.threshold)


def _for_other_lesions(measurer: Any, settings: Settings) -> Any:
    """The shipped network has seen only lung nodules, so it measures other lesions only if the user names it."""
    if not getattr(measurer, "lung_nodules_only", False):
        return measurer
    if {"masks", "seg"} & set(settings.export):
        raise LungdetError(
            "masks and seg hold the findings' outlines, but measurement is off, as the detector is not for lung "
            "nodules. To outline its findings anyway, give --measurement shipped or a file."
        )
    note = "Not measured: not a lung nodule. See --measurement."
    return LoadedMeasurer(lambda scan, boxes, **_: unmeasured(len(boxes), note), {"measurement": "off"})


def measurement_origin(measuring: FindingMeasurer | None) -> dict[str, Any]:
    measurer = measuring and measuring.measurer
    if isinstance(measurer, LoadedMeasurer):
        return measurer.origin
    return {"measurement": "off" if measurer is None else type(measurer).__name__}

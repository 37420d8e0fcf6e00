"""Detecting, measuring and following up from Python."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lungdet.errors import LungdetError, root_cause
from lungdet.labels.checks import box_problems
from lungdet.labels.common import ASSUMED_DIAMETER_MM
from lungdet.labels.visits import NUMBERED
from lungdet.measurement.findings import FindingMeasurer
from lungdet.pipeline.measuring import make_measurer
from lungdet.pipeline.networks import default_pipeline
from lungdet.pipeline.pipeline import Pipeline
from lungdet.pipeline.transforms import load_image
from lungdet.records import Case, Findings, Result
from lungdet.settings import Settings, check_value, split_presets
from lungdet.tasks.follow_up import FollowUp, conclude_follow_up, follow_cohort
from lungdet.tasks.running import check_keys, task_context

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)


class Model:
    """A detector that is ready to run. `load_model` makes one."""

    def __init__(self, pipeline: Pipeline, *, identify: bool = False) -> None:
        self._pipeline, self._identify = pipeline, identify
        self._patients: dict[object, str] = {}
        self.classes: tuple[str, ...] = pipeline.network.recipe.classes
        self.threshold: float | None = pipeline.threshold

    def detect(self, image: Any, affine: ArrayLike | None = None) -> Result:
        """Find and measure the nodules in one scan.

        `image` is a path, a nibabel, SimpleITK or MONAI image, or an array of HU with the `affine` that takes its
        indices to LPS millimetres. A scan that cannot be read raises LungdetError.
        """
        source, scan = load_image(image, affine, self._pipeline.network.recipe.profile, identify=self._identify)
        if NUMBERED.fullmatch(source.info.patient or ""):  # the numbers go on from call to call
            identity = source.group if source.patient else source.path.absolute()
            name = self._patients.setdefault(identity, f"patient-{len(self._patients) + 1:05d}")
            source = replace(source, info=replace(source.info, patient=name))
        return _logged(self._pipeline(source, replace(scan, info=source.info)))


def measure(
    image: Any,
    places: ArrayLike,
    affine: ArrayLike | None = None,
    *,
    measurement: str | os.PathLike = "shipped",
    device: str = "auto",
) -> Result:
    """Outline and measure the nodules at given places, without detecting.

    `places` are points (N, 3) or boxes (N, 6: centre, then size) in LPS millimetres. `image` and `affine` are as for
    `Model.detect`, and `measurement` and `device` are the command's keys.
    """
    boxes, are_points = _as_boxes(places)
    measuring = FindingMeasurer(make_measurer(str(measurement), device))
    source, scan = load_image(image, affine)
    case = Case(source, Findings.of(boxes), unsized=tuple(range(len(boxes))) if are_points else ())
    misfits = [replace(event, status="ok") for event in box_problems(case, scan.hu.shape, scan.affine)]
    return _logged(measuring.annotated(case, replace(scan, events=(*scan.events, *misfits)), ("nodule",)))


def _as_boxes(places: ArrayLike) -> tuple[np.ndarray, bool]:
    problem = "places must be points (x, y, z) or boxes (x, y, z and three sides), as finite numbers in LPS mm."
    try:
        rows = np.atleast_2d(np.asarray(places, np.float64))
    except (TypeError, ValueError):
        raise LungdetError(problem) from None
    if not rows.size:
        return np.zeros((0, 6)), False
    if rows.ndim != 2 or rows.shape[1] not in (3, 6) or not np.isfinite(rows).all():
        raise LungdetError(problem)
    return np.pad(rows, ((0, 0), (0, 6 - rows.shape[1])), constant_values=ASSUMED_DIAMETER_MM), rows.shape[1] == 3


def _logged(result: Result) -> Result:
    for event in result.events:
        log.warning("%s: %s", result.source.scan_id, event.message)
    return result


def load_model(
    weights: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    *,
    preset: str | os.PathLike | None = None,
    **keys: Any,
) -> Model:
    """The weights in a file, "zoo", or by default those that `lungdet detect` would use.

    A list of files, or a cross-validation's ckpt_dir, gives an ensemble.
    `keys` are that command's keys. `preset` is an overlay on configs/inference.json, which a custom network needs.
    """
    keys = {"weights": check_value("weights", weights), **keys}
    if preset is None:
        settings, pipeline = Settings.of(keys), None
    else:
        settings, pipeline = _from_configs(str(preset), keys)
    for warning in check_keys("detect", settings, keys.keys() & vars(settings).keys()):
        log.warning("%s", warning)
    return Model(pipeline or default_pipeline(settings), identify=settings.identify)


def follow_up(
    input: str | os.PathLike | None = None,
    output_dir: str | os.PathLike | None = None,
    *,
    preset: str | os.PathLike | None = None,
    **keys: Any,
) -> FollowUp:
    """Do what `lungdet follow_up` does, with its keys, and return the tables that it wrote.

    A scan that is unusable or was not followed has the category 0, and raises only with `strict=True`.
    """
    keys = {"input": input, "output_dir": output_dir, **keys}
    keys = {name: value for name, value in keys.items() if value is not None}
    with _unwrapped_errors():
        config = None if preset is None else _config("follow_up", str(preset), keys)
        settings = config.check() if config else Settings.of(keys)
        with task_context("follow_up", settings, keys.keys() & vars(settings).keys(), config):
            done = follow_cohort(settings, config)
    if settings.strict:
        conclude_follow_up(done, settings)
    return done


def _from_configs(preset: str, keys: dict[str, Any]) -> tuple[Settings, Pipeline]:
    with _unwrapped_errors():
        config = _config("detect", preset, keys)
        settings = config.check()
        if config.overrides("handlers"):
            raise LungdetError("handlers would have no effect: Model.detect runs no engine. Leave them out.")
        return settings, config.build_evaluator().pipeline


def _config(task: str, preset: str, keys: dict[str, Any]) -> "BundleConfig":
    from lungdet.config.bundle import BundleConfig
    from lungdet.hosts.wiring import make_workflow

    return BundleConfig(make_workflow(task, split_presets(preset), keys, set_logging=False).parser, task)


@contextmanager
def _unwrapped_errors() -> Iterator[None]:
    """MONAI wraps a part's error in one of its own."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(cause := root_cause(error), LungdetError):
            raise cause from None
        raise

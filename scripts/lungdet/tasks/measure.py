"""Outlining and measuring the user's own annotations. The detector is neither loaded nor run."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lungdet import __version__
from lungdet.cohort.inputs import cases_to_measure
from lungdet.cohort.loading import Item, Request, ScanDataset, ScanLoader, identity_collate
from lungdet.cohort.loop import ScanLoop
from lungdet.cohort.recording import run_recorded
from lungdet.errors import LungdetError
from lungdet.labels.common import Unlabelled
from lungdet.measurement.findings import FindingMeasurer
from lungdet.phrases import counted
from lungdet.pipeline.measuring import make_measurer, measurement_origin
from lungdet.records import Case, Event, Result, Scan
from lungdet.settings import Settings

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)

_MOST_CLASSES = 1000


def run(settings: Settings, config: "BundleConfig | None") -> None:
    """Without a config, the measurer is built directly."""
    measurer = config.build_engine() if config else make_measurer(settings.measurement, settings.device)
    measuring, parts = FindingMeasurer(measurer), config.describe_parts() if config else {}
    cases, problems = cases_to_measure(settings)
    if excluded := sum(len(case.excluded) for case in cases):
        log.info("Not measured: %s.", counted(excluded, "excluded finding"))
    classes = _class_names(cases, settings.classes or ("nodule",))
    overridden = {"overridden": parts["overridden"]} if parts.get("overridden") else {}
    about = {"version": __version__, **measurement_origin(measuring)}
    about["settings"] = {"task": "measure", "classes": list(classes), **overridden}
    loop = _Annotations(ScanLoader(_AnnotatedScans(cases, identity_collate)), measuring, classes)
    run_recorded(replace(settings, threshold=None, classes=classes), loop, about, parts.get("digests"), annotated=True)
    if problems:
        cause = problems[0].message
        raise LungdetError(f"Some labels were not measured; the results of the others are written. {cause}")


def _class_names(cases: Sequence[Case], given: tuple[str, ...]) -> tuple[str, ...]:
    """A class needs no name to be measured, but the exports show one."""
    highest = max((label for case in cases for label in case.nodules.labels.tolist()), default=0)
    if highest >= _MOST_CLASSES:
        raise LungdetError(f"The labels have the class {highest}. Count the classes from 0, or remove their column.")
    return (*given, *(f"class {label}" for label in range(len(given), highest + 1)))


class _AnnotatedScans(ScanDataset):
    def load(self, request: Request) -> Item:
        case = request.case
        if isinstance(case, Unlabelled):  # an empty result would pass for a scan without nodules
            return case, Result(case.source, events=(replace(case.problem, details={}),))
        return super().load(request)

    def prepare(self, case: Case, scan: Scan) -> dict[str, Any]:
        return {}


class _Annotations(ScanLoop):
    def __init__(self, loader: ScanLoader, measuring: FindingMeasurer, classes: Sequence[str]) -> None:
        super().__init__(loader)
        self._measuring, self._classes = measuring, classes

    def _result(self, case: Case, data: dict[str, Any]) -> tuple[Result, str]:
        result = self._measuring.annotated(case, data["scan"], self._classes)
        if count := len(case.excluded):  # or else a scan with nothing but these would pass for one without nodules
            message = f"{case.source.path} has {counted(count, 'excluded finding')}. Such findings are not measured."
            result = replace(result, events=(*result.events, Event("excluded_not_measured", message)))
        return result, "from the annotations"

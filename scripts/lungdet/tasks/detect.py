"""Detecting in a cohort, with labels or without."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from lungdet.cohort.inputs import cases_to_detect
from lungdet.cohort.loading import ScanDataset, ScanLoader
from lungdet.cohort.loop import Cohort
from lungdet.cohort.privacy import hidden_cases
from lungdet.cohort.recording import run_recorded
from lungdet.cohort.series import passed_over_series
from lungdet.errors import LungdetError
from lungdet.followup.best_series import PassedOver
from lungdet.measurement.findings import MOST_WITHOUT_THRESHOLD
from lungdet.output.step_journal import StepJournal
from lungdet.pipeline.measuring import measurement_origin
from lungdet.pipeline.networks import default_pipeline, provenance
from lungdet.scoring.evaluation import evaluate
from lungdet.settings import Settings

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)


def run(settings: Settings, config: "BundleConfig | None") -> None:
    """Search every scan, or the best of each study."""
    cohort = build_cohort(settings, config)
    run_cohort(settings, cohort, config, choose_series(settings, cohort) if settings.series == "best" else ())


def run_cohort(
    settings: Settings, cohort: Cohort, config: "BundleConfig | None", passed_over: Sequence[PassedOver] = ()
) -> None:
    """Search a cohort that `config` has built, and score it if it is labelled."""
    settings, about, digests = describe_run(settings, cohort, config)
    measurer = cohort.pipeline.measuring and cohort.pipeline.measuring.measurer
    score = partial(
        evaluate,
        seed=settings.seed,
        threshold=settings.threshold,
        trained_on=cohort.pipeline.network.recipe.patients or None,
        measurement_trained_on=getattr(measurer, "patients", None) or None,
    )
    run_recorded(settings, cohort, about, digests, score=score if cohort.labelled else None, passed_over=passed_over)


def build_cohort(settings: Settings, config: "BundleConfig | None") -> Cohort:
    """Without a config, the default parts are built directly."""
    if config is not None:
        return config.build_evaluator()
    pipeline = default_pipeline(settings)
    loader = ScanLoader(ScanDataset(cases_to_detect(settings), pipeline.preprocessing))
    return Cohort(pipeline, loader, labelled=False)


def choose_series(
    settings: Settings, cohort: Cohort, labelled: Collection[str] = (), *, drop: bool = True
) -> list[PassedOver]:
    """All but the best series of each study. With `drop` they are taken out of `cohort`."""
    cases = hidden_cases(cohort.cases, settings)  # a host or an override may have brought its own
    journal, profile = (
        StepJournal(settings.outputs / "journal", settings.resume),
        cohort.pipeline.network.recipe.profile,
    )
    passed_over = passed_over_series([case.source for case in cases], journal, profile, labelled)
    dropped = {one.source.scan_id for one in passed_over if drop}
    cohort.loader.dataset.cases = [case for case in cases if case.source.scan_id not in dropped]
    return passed_over


def describe_run(
    settings: Settings, cohort: Cohort, config: "BundleConfig | None"
) -> tuple[Settings, dict[str, Any], object]:
    """The keys with the weights' threshold and classes, the content of run.json, and the digests of the parts."""
    if not cohort.cases:
        raise LungdetError("No scans were given. Give a file or a folder with --input, or --data_list_file_path.")
    pipeline = cohort.pipeline
    measurement = measurement_origin(pipeline.measuring)
    if {"masks", "seg"} & set(settings.export) and measurement["measurement"] == "off":
        raise LungdetError(
            "masks and seg hold the findings' outlines, but measurement is off, as the detector is not for lung "
            "nodules or the evaluator has no measurer. Give --measurement shipped or a file."
        )
    network, parts = pipeline.network, config.describe_parts() if config else {}
    threshold, classes = pipeline.threshold, network.recipe.classes
    log.info("Precision %s on %s.", pipeline.precision, next(network.parameters()).device)
    if threshold is None:
        log.warning(
            "These weights store no threshold, so every detection counts as a finding, and only the best %d of a scan "
            "are measured. Give --threshold, such as 0.5.",
            MOST_WITHOUT_THRESHOLD,
        )
    overridden = {"overridden": parts["overridden"]} if parts.get("overridden") else {}
    crop_to_lungs = settings.crop_to_lungs and network.recipe.domain == "lung_nodules"
    about = provenance(network, pipeline.precision, crop_to_lungs=crop_to_lungs, **pipeline.windowing, **overridden)
    about["settings"] |= {"threshold": threshold, "classes": list(classes), "flips": pipeline.flips}
    about |= measurement
    return replace(settings, threshold=threshold, classes=classes), about, parts.get("digests")

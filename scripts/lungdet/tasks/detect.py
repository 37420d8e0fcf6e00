"""Detecting in a cohort, with labels or without."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from lungdet.cohort.inputs import cases_to_detect
from lungdet.cohort.loading import ScanDataset, ScanLoader
from lungdet.cohort.loop import Cohort
from lungdet.cohort.recording import run_recorded
from lungdet.errors import LungdetError
from lungdet.measurement.findings import MOST_WITHOUT_THRESHOLD
from lungdet.pipeline.measuring import measurement_origin
from lungdet.pipeline.networks import default_pipeline, provenance
from lungdet.scoring.evaluation import evaluate
from lungdet.settings import Settings

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig

log = logging.getLogger(__name__)


def run(settings: Settings, config: "BundleConfig | None") -> None:
    """Without a config, the default parts are built directly."""
    if config is None:
        pipeline = default_pipeline(settings)
        loader = ScanLoader(ScanDataset(cases_to_detect(settings), pipeline.preprocessing))
        run_cohort(settings, Cohort(pipeline, loader, labelled=False), None)
    else:
        run_cohort(settings, config.build_evaluator(), config)


def run_cohort(settings: Settings, cohort: Cohort, config: "BundleConfig | None") -> None:
    """`config` is what built `cohort`."""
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
    score = partial(
        evaluate,
        seed=settings.seed,
        threshold=threshold,
        trained_on=network.recipe.patients or None,
        measurement_trained_on=getattr(pipeline.measuring and pipeline.measuring.measurer, "patients", None) or None,
    )
    settings = replace(settings, threshold=threshold, classes=classes)
    run_recorded(settings, cohort, about, parts.get("digests"), score=score if cohort.labelled else None)

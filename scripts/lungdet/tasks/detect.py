"""Detecting in a cohort, with labels or without."""

import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from lungdet.errors import LungdetError
from lungdet.inference.cohort import Cohort, ScanDataset, ScanLoader
from lungdet.inference.pipeline import Pipeline
from lungdet.measurement.findings import MOST_WITHOUT_THRESHOLD
from lungdet.scoring.evaluation import evaluate
from lungdet.settings import Settings
from lungdet.tasks.inputs import cases_to_detect
from lungdet.tasks.measuring import measurement_origin, with_measuring
from lungdet.tasks.networks import default_pipeline, provenance
from lungdet.tasks.recording import run_recorded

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


def with_keys(pipeline: Pipeline, settings: Settings, config: "BundleConfig | None") -> Pipeline:
    """With the keys that the configs of version 0.1.0 do not pass to their evaluator."""
    return with_measuring(pipeline, settings, config).refreshed(flips=pipeline.flips or settings.flips)


def run_cohort(settings: Settings, cohort: Cohort, config: "BundleConfig | None") -> None:
    """`config` is what built `cohort`."""
    if not cohort.cases:
        raise LungdetError("No scans were given. Give a file or a folder with --input, or --data_list_file_path.")
    cohort.pipeline = pipeline = with_keys(cohort.pipeline, settings, config)
    network, parts = pipeline.network, config.describe_parts() if config else {}
    threshold, classes = network.operating_threshold(settings.threshold), network.recipe.classes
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
    about |= measurement_origin(pipeline.measuring)
    score = partial(
        evaluate,
        seed=settings.seed,
        threshold=threshold,
        trained_on=network.recipe.patients or None,
        measurement_trained_on=getattr(pipeline.measuring and pipeline.measuring.measurer, "patients", None) or None,
    )
    settings = replace(settings, threshold=threshold, classes=classes)
    run_recorded(settings, cohort, about, parts.get("digests"), score=score if cohort.labelled else None)

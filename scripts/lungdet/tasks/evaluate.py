"""Detection in labelled scans, with scoring."""

from typing import TYPE_CHECKING

from lungdet.settings import Settings
from lungdet.tasks.detect import run_cohort

if TYPE_CHECKING:
    from lungdet.config.bundle import BundleConfig


def run(settings: Settings, config: "BundleConfig") -> None:
    run_cohort(settings, config.build_evaluator(), config)

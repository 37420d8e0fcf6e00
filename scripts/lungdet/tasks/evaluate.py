"""Detection in labelled scans, with scoring."""

from lungdet.config.bundle import BundleConfig
from lungdet.settings import Settings
from lungdet.tasks.detect import run_cohort


def run(settings: Settings, config: BundleConfig) -> None:
    """As `detect`, with the config's labelled scans."""
    run_cohort(settings, config.build_evaluator(), config)

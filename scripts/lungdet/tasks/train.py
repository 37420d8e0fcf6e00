"""Training one model, or one for each fold."""

from lungdet.config.bundle import BundleConfig
from lungdet.errors import LungdetError
from lungdet.settings import Settings
from lungdet.tasks.cross_validation import cross_validate
from lungdet.tasks.training_run import archive_training_results, train
from lungdet.training.trainer import NO_SCANS


def run(settings: Settings, config: BundleConfig) -> None:
    """Refuse bad input, then train."""
    config.build_network()  # bad input is refused before anything is moved
    has_study = config.uses("study") and config.build("study").training
    if not has_study and not config.build("train#dataset#data"):
        raise LungdetError(NO_SCANS)
    if settings.pseudonyms and not all(config.uses("split", by=f"{part}#dataset") for part in ("train", "validate")):
        raise LungdetError("Scans that an override gives a dataset get no pseudonyms. Name them in a data list.")
    if settings.folds:
        cross_validate(settings, config)
    else:
        archive_training_results(settings)
        train(settings, config)

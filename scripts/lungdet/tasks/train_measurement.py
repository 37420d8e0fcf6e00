"""Training the network that outlines findings, and writing its weights file."""

import logging
from dataclasses import replace
from pathlib import Path

from lungdet.cohort import inputs
from lungdet.cohort.cases import with_extra_data_lists
from lungdet.cohort.splits import record_in_folder
from lungdet.config.bundle import BundleConfig
from lungdet.detector.weights import read_weights
from lungdet.errors import LungdetError
from lungdet.files import keep_copy, write_bytes
from lungdet.key_values import OFF, ON
from lungdet.labels.split import Part, known_parts
from lungdet.labels.study import Study
from lungdet.measurement.measurer import Measurer
from lungdet.measurement.weights import SHIPPED, MeasurementWeights, read_measurement_weights
from lungdet.settings import WEIGHTS_FILE, Settings
from lungdet.training.measurement.intake import with_masks

log = logging.getLogger(__name__)

_BESIDE_SHIPPED = "own_measurement.pt"


def measurement_study(settings: Settings) -> Study:
    """The scans and outlines to train the measurement on.

    Args:
        settings: The keys that name the scans and the labels, with `masks` and `extra_data_lists`.
    """
    if not (settings.data_list_file_path or settings.dataset_dir):
        raise LungdetError("No scans were given. Give --data_list_file_path, or --dataset_dir with --annotations.")
    if settings.masks and not (settings.data_list_file_path or settings.annotations):
        settings = replace(settings, annotations=settings.masks, masks=None)
    study = inputs.study(settings)
    if settings.masks:
        root = settings.dataset_dir or Path(str(settings.data_list_file_path)).parent
        study = with_masks(study, settings.masks, root, inputs.label_options(settings))
    return _with_detectors_split(with_extra_data_lists(study, settings), settings.models)


def _with_detectors_split(study: Study, folder: Path) -> Study:
    """`evaluate` scores the outlines on the test set of the detector in ckpt_dir, so that is held out here too."""
    path = folder / WEIGHTS_FILE
    recipe = read_weights(path).recipe if path.exists() else None
    parts = known_parts(study.training, (recipe and recipe.split) or record_in_folder(folder, study.training))
    training, validation, test = ([c for c in study.training if parts.get(c, Part.TRAINING) == part] for part in Part)
    if not validation and not test:
        return study
    log.info("%d validation and %d test scans are those of the detector in %s.", len(validation), len(test), folder)
    return replace(study, training=training, validation=validation, testing=[*study.testing, *study.validation, *test])


def starting_measurement(settings: Settings) -> MeasurementWeights | None:
    """The measurement weights that training starts from, or None to train from scratch.

    Args:
        settings: The keys. It reads `measurement`.
    """
    if settings.measurement == OFF:
        log.info("Training from scratch.")
        return None
    path = SHIPPED if settings.measurement in (ON, "shipped") else Path(settings.measurement).expanduser()
    log.info("Fine-tuning %s. To train from scratch, give --measurement False.", path)
    return read_measurement_weights(path)


def run(settings: Settings, config: BundleConfig) -> None:
    """Train, and write the weights. Earlier ones are kept as a copy."""
    trainer = config.build_engine()
    if config.uses("study"):
        for problem in config.build("study").problems:
            log.warning("%s", problem.message)
    weights = trainer.run()

    path = settings.models / SHIPPED.name
    if path.resolve() == SHIPPED.resolve():  # else `--measurement shipped` would come to mean other weights
        path = path.with_name(_BESIDE_SHIPPED)
    keep_copy(path)
    write_bytes(path, weights.to_bytes())
    if Measurer(weights).fault:
        log.warning("%s is written, but cannot measure yet. Train for more --steps, or fine-tune.", path)
    else:
        log.info("Measure with the new weights by giving --measurement %s.", path)

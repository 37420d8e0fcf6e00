"""Training the networks that follow a detector, and writing them into its weights file."""

import logging
from dataclasses import replace

from lungdet.cohort.splits import record_in_folder
from lungdet.config.bundle import BundleConfig
from lungdet.detector.weights import save_tensors
from lungdet.errors import LungdetError
from lungdet.files import keep_copy
from lungdet.labels.leakage import traces
from lungdet.pipeline.ensemble import Ensemble
from lungdet.second_stage.stage import weights_entries
from lungdet.settings import WEIGHTS_FILE, Settings
from lungdet.tasks.training_run import archive_training_results
from lungdet.training.trainer import NO_SCANS

log = logging.getLogger(__name__)


def run(settings: Settings, config: BundleConfig) -> None:
    """Train, and write the detector with its new stage. Earlier weights are kept as a copy."""
    network = config.build_network()  # bad input is refused before anything is moved
    if isinstance(network, Ensemble):
        raise LungdetError(
            "A second stage is trained for one detector, but the weights are an ensemble. Train one for each member, "
            "with that file as --weights and a --ckpt_dir of its own. Or train one, and give it to all members with "
            "`lungdet detect --second_stage FILE`."
        )
    if config.uses("study") and not config.build("study").training:
        raise LungdetError(NO_SCANS)
    if config.uses("study") and network.folder and not network.recipe.split:
        network.recipe = replace(network.recipe, split=record_in_folder(network.folder, config.build("study").training))
    archive_training_results(settings)
    stage = config.build_engine().run()

    path = settings.models / WEIGHTS_FILE
    recipe = replace(network.recipe, patients=traces(hashes=network.recipe.patients + stage.patients))
    if stage.classifiers:
        recipe = replace(recipe, without_classifiers="")
    if stage.mass_network is not None:
        recipe = replace(recipe, without_masses="")
    keep_copy(path)
    save_tensors(path, weights_entries(network.state_dict(), recipe, stage))
    log.info("%s holds the detector and its second stage. Test it with `lungdet evaluate --weights %s`.", path, path)

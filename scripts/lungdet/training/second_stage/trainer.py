"""Trains a second stage for a finished detector."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from lungdet.detector.network import DetectionNetwork
from lungdet.devices import choose_precision
from lungdet.errors import LungdetError
from lungdet.files import unused_name
from lungdet.labels.leakage import traces
from lungdet.records import Case
from lungdet.scans.discovery import find_scans
from lungdet.second_stage.classifier import CropClassifier
from lungdet.second_stage.mass_network import MassNetwork
from lungdet.second_stage.stage import SecondStage, stage_of
from lungdet.settings import restore_hashes
from lungdet.training.augment.pasting import allowed_stamps
from lungdet.training.augment.stamps import Stamp
from lungdet.training.loop import fit, seeded
from lungdet.training.second_stage.calibration import HeldOut, calibrated, is_worse, score_case
from lungdet.training.second_stage.chests import coarse_chest
from lungdet.training.second_stage.classification import held_out_patients, train_classifier
from lungdet.training.second_stage.examples import Example, pasted_examples
from lungdet.training.second_stage.masses import MassChest, MassObjective
from lungdet.training.second_stage.mining import CachedDetector, load_volume, mine

log = logging.getLogger(__name__)

_THRESHOLD_SCANS = 12  # with this many whole validation scans, no training scan is left out
_MAX_CHESTS = 200  # for the mass network; each takes about 10 MB of memory
_STEPS, _MASS_STEPS = 1500, 4000
_LEARNING_RATE, _FINE_TUNING_RATE, _MASS_LEARNING_RATE_FACTOR = 2e-3, 5e-4, 2


class SecondStageTrainer:
    """Trains crop classifiers on a detector's false positives, and a mass network. Then sets scores and threshold.

    Args:
        network: The detector. Training starts from its second stage, if it has one.
        training: Labelled whole scans and crops.
        validation: Labelled scans that only calibrate the scores and set the threshold.
        ckpt_dir: Checkpoints go into its folder second_stage.
        steps: For each classifier; by default 1500. 0 keeps the classifiers that it starts from, if any.
        mass_steps: For the mass network. 0 keeps the one that it starts from, which is the default; 4000 if none.
        classifiers: How many to train. Each leaves out a few other whole scans, which then help to set the threshold.
        classifier_def: Any module from (B, 1, 24, 24, 24) crops to (B,) logits, in place of the built-in one.
        background: A scan or a folder of scans without a mass. Their lungs need not have been read for nodules.
        library: A folder of real nodules to paste. Those of held-out patients are left out.
        pasted: How many faint or large nodules to paste, as labels have few of them.
        learning_rate: The classifiers' peak learning rate: 0.002, or 0.0005 to fine-tune. The mass network's is double.
        precision: Of the detector, and of training, where fp16 means fp32.
        seed: The same seed and data give the same weights on the same machine.
        resume: Continue from the checkpoints.
    """

    def __init__(
        self,
        network: DetectionNetwork,
        training: Sequence[Case],
        validation: Sequence[Case],
        ckpt_dir: str | Path,
        *,
        steps: int | None = None,
        mass_steps: int | None = None,
        classifiers: int = 2,
        classifier_def: nn.Module | None = None,
        background: str | Path | None = None,
        library: str | Path | None = None,
        pasted: int = 3000,
        learning_rate: float | None = None,
        precision: str = "auto",
        seed: int = 0,
        resume: bool = False,
    ) -> None:
        if network.recipe.domain != "lung_nodules":
            raise LungdetError(
                f"A second stage learns from pasted nodules and drawn lung masses, but these weights have the domain "
                f"{network.recipe.domain}. Use the detector alone."
            )
        self.start = stage_of(network) or SecondStage((), None, network.recipe.window_hu)
        has_classifiers = bool(self.start.classifiers)
        steps = _STEPS if steps is None else steps
        if mass_steps is None:
            mass_steps = _MASS_STEPS if self.start.mass_network is None else 0
        learning_rate = learning_rate or (_FINE_TUNING_RATE if has_classifiers else _LEARNING_RATE)
        counts = {"steps": steps, "mass_steps": mass_steps, "classifiers": classifiers, "pasted": pasted}
        for name, value in counts.items():
            least = 1 if name == "classifiers" else 0
            if type(value) is not int or value < least:
                raise LungdetError(f"The trainer's {name} is {value!r}. Give a whole number of at least {least}.")
        if not steps and not mass_steps and not has_classifiers:
            raise LungdetError("steps and mass_steps are 0, and there are no classifiers to calibrate. Raise one.")
        if not steps and classifier_def is not None and not has_classifiers:
            raise LungdetError("classifier_def is for training the classifiers, but steps is 0. Leave it out.")
        if library and not steps and not mass_steps:
            raise LungdetError("library is for training, but steps and mass_steps are 0. Leave it out.")
        self.network, self.training, self.validation = network, training, validation
        self.steps, self.mass_steps, self.classifiers, self.pasted = steps, mass_steps, classifiers, pasted
        self.classifier_def, self.background, self.library = classifier_def, background, library
        self.folder, self.seed, self.learning_rate = Path(ckpt_dir) / "second_stage", seed, learning_rate
        self.device, self.resume = next(network.parameters()).device, resume
        self.recipe = replace(network.recipe, window_hu=self.start.window_hu)  # a second stage keeps its window
        self.precision = choose_precision(precision, self.device)
        self.detect = CachedDetector(network, self.precision, self.folder / "detections", self.recipe.window_hu)

    def run(self) -> SecondStage:
        """Train, and return the calibrated stage. Classifiers that do not help on validation are not returned."""
        start = self.start
        for path in sorted(self.folder.glob("*.pt")):
            # Or resuming this run would meet an earlier run's later checkpoints.
            if not self.resume and not Path(path.stem).suffix:
                path.rename(unused_name(path))
        sources = find_scans(Path(restore_hashes(str(self.background)))) if self.background else []
        background, stamps = [Case(source) for source in sources], self._stamps()

        if self.steps:
            examples, whole_scans = mine(self.training, background, self.recipe, self.detect)
        else:
            examples, whole_scans = [], [case for case in self.training if not load_volume(case, self.recipe).is_crop]
        if self.mass_steps and not (whole_scans or background):
            raise LungdetError("The mass network needs whole scans, but the data has only crops. Give --mass_steps 0.")

        classifiers, out_of_fold = start.classifiers, []
        if self.steps:
            missing = _THRESHOLD_SCANS - sum(not load_volume(case, self.recipe).is_crop for case in self.validation)
            folds = held_out_patients(whole_scans, examples, self.classifiers, missing)
            classifiers = self._train_classifiers(examples, stamps, folds)
            for classifier, patients in zip(classifiers, folds, strict=True):
                out_of_fold += [(case, (classifier,)) for case in whole_scans if case.source.group in patients]
        del examples
        mass_network = start.mass_network
        if self.mass_steps:
            mass_network = self._train_mass_network(whole_scans, background, stamps)

        seen = (case.source for case in (*self.training, *background))
        trained_on = traces(seen, [*start.patients, *(patient for stamp in stamps for patient in stamp.patient)])
        stage = replace(start, classifiers=classifiers, mass_network=mass_network, patients=trained_on)
        if not classifiers:
            return stage
        log.info("Scoring %d validation and %d out-of-fold scans.", len(self.validation), len(out_of_fold))
        held_out = self._score(stage, out_of_fold)
        before = None
        if self.steps and start.classifiers:
            before = self._score(start, [(case, start.classifiers) for case, _ in out_of_fold])
        if not is_worse(held_out, before):
            return calibrated(stage, held_out)
        if before is None:
            log.warning("The classifiers are worse than none, so they are left out. Train with more --steps.")
            return replace(stage, classifiers=())
        log.warning("Training did not improve the classifiers, so those that it started from are kept.")
        return calibrated(replace(stage, classifiers=start.classifiers), before)

    def _score(self, stage: SecondStage, out_of_fold: Sequence[tuple[Case, tuple[nn.Module, ...]]]) -> list[HeldOut]:
        """The validation cases, and training cases with the classifiers that are to score each."""
        load = partial(load_volume, recipe=self.recipe)
        scored = [score_case(case, load(case), self.detect, stage, is_validation=True) for case in self.validation]
        for case, classifiers in out_of_fold:
            own = replace(stage, classifiers=classifiers)
            scored.append(score_case(case, load(case), self.detect, own, is_validation=False))
        return scored

    def _stamps(self) -> list[Stamp]:
        if not self.library:
            return []
        held_out = set().union(getattr(self.training, "held_out", ()), *(c.source.identities for c in self.validation))
        return allowed_stamps(Path(self.library), held_out)

    def _train_classifiers(
        self, examples: list[Example], stamps: list[Stamp], folds: list[set[str]]
    ) -> tuple[nn.Module, ...]:
        spacing, rng = np.array(self.recipe.spacing_mm), np.random.default_rng(self.seed)
        pasted = pasted_examples(examples, stamps, self.pasted, spacing, self.recipe.window_hu, rng)
        classifiers = []
        for fold, patients in enumerate(folds):
            classifier = self._starting_classifier(fold).to(self.device).requires_grad_()
            options = self._options(f"classifier{fold}", self.steps, self.seed + fold, self.learning_rate)
            train_classifier(classifier, examples, pasted, patients, spacing, self.precision, **options)
            classifiers.append(classifier)
        return tuple(classifiers)

    def _starting_classifier(self, fold: int) -> nn.Module:
        if trained := self.start.classifiers:
            return copy.deepcopy(trained[fold % len(trained)])
        if self.classifier_def is not None:
            return copy.deepcopy(self.classifier_def)
        classifier = seeded(CropClassifier, self.seed + fold)
        if self.network.recipe.architecture == "compact" and not self.network.recipe.custom_network:
            classifier.body.load_state_dict(self.network.get_submodule("feature_extractor.body").state_dict())
        else:
            log.warning(
                "The classifier starts from random weights, so it needs many steps. Try --second_stage shipped."
            )
        return classifier

    def _train_mass_network(self, scans: list[Case], background: list[Case], stamps: list[Stamp]) -> nn.Module:
        recipe = self.recipe
        if len(scans) > _MAX_CHESTS:
            log.info("The mass network trains on the %d scans with the largest nodules.", _MAX_CHESTS)
            scans = sorted(scans, key=lambda case: -case.nodules.diameters.max(initial=0))[:_MAX_CHESTS]
        cases = [*scans, *background]
        chests = [MassChest.of(case, coarse_chest(load_volume(case, recipe), recipe.window_hu)) for case in cases]
        network = copy.deepcopy(self.start.mass_network) or seeded(MassNetwork, self.seed)
        options = self._options("masses", self.mass_steps, self.seed, _MASS_LEARNING_RATE_FACTOR * self.learning_rate)
        objective = MassObjective(
            network.to(self.device).requires_grad_(), chests, recipe.window_hu, stamps, self.precision
        )
        summary = np.array([(3, *one.channels.shape[1:], one.channels[2].count_nonzero()) for one in chests], np.int64)
        fit(objective, fingerprint=hashlib.sha256(summary.data).hexdigest(), **options)
        return network

    def _options(self, name: str, steps: int, seed: int, learning_rate: float) -> dict[str, Any]:
        options: dict[str, Any] = {"steps": steps, "seed": seed, "learning_rate": learning_rate}
        return options | {"checkpoint": self.folder / f"{name}.pt", "resume": self.resume}

"""Trains a second stage for a finished detector."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lungdet.augment.stamps import Stamp
from lungdet.errors import LungdetError
from lungdet.model.recipe import Recipe
from lungdet.model.second_stage import SecondStage
from lungdet.records import Case
from lungdet.training.second_stage.calibration import HeldOut, choose_threshold, fit_calibration, score_case
from lungdet.training.second_stage.chests import coarse_chest
from lungdet.training.second_stage.examples import Detect, pasted_examples
from lungdet.training.second_stage.folds import held_out_patients, train_classifier
from lungdet.training.second_stage.masses import mass_channels, train_mass_network
from lungdet.training.second_stage.mining import Load, mine

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class SecondStagePlan:
    """How a second stage is trained.

    Args:
        classifier_steps: For each classifier, of 32 crops. 0 trains none.
        folds: The number of classifiers. Each leaves out other whole scans, and the threshold is set on those.
        pasted: The number of faint or large nodules that are pasted into the training data.
        mass_steps: For the mass network, of 4 patches. 0 trains none.
        seed: The same seed and data give the same weights on the same machine.
    """

    classifier_steps: int = 1500
    folds: int = 2
    pasted: int = 1500
    mass_steps: int = 4000
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = 1 if name == "folds" else 0
            if type(value) is not int or value < least:
                raise LungdetError(f"The second stage's {name} is {value!r}. Give a whole number of at least {least}.")


@dataclass(frozen=True, eq=False)
class Trained:
    stage: SecondStage
    threshold: float | None  # for 1 false positive per scan; None without held-out whole scans
    held_out: list[HeldOut]  # what the threshold and the calibration were set on


def train_second_stage(
    plan: SecondStagePlan,
    recipe: Recipe,
    detect: Detect,
    load: Load,
    folder: Path,
    *,
    training: Sequence[Case],
    validation: Sequence[Case] = (),
    background: Sequence[Case] = (),
    stamps: Sequence[Stamp] = (),
    body: nn.Module | None = None,
    device: torch.device | None = None,
) -> Trained:
    """Checkpoints go into `folder`, and a second call resumes from them.

    `load` gives a case's whole volume as the detector takes it. Cases may be whole scans or crops. `background` are
    scans without masses whose lungs were not read for nodules. `stamps` must hold no validation patient.
    The classifiers start from `body`, a `compact` detector's; without it they need many more steps.
    """
    device, spacing, window = device or torch.device("cpu"), np.array(recipe.spacing_mm), recipe.window_hu
    folder.mkdir(parents=True, exist_ok=True)
    examples, whole_scans = mine(training, background, load, detect, window)
    if plan.mass_steps and not (whole_scans or background):
        raise LungdetError("The mass network needs whole scans, but the data has only crops. Set mass_steps to 0.")

    classifiers, held_out = [], []
    if plan.classifier_steps:
        pasted = pasted_examples(examples, stamps, plan.pasted, spacing, window, np.random.default_rng(plan.seed))
        for fold, patients in enumerate(held_out_patients(whole_scans, examples, plan.folds)):
            steps, seed, checkpoint = plan.classifier_steps, plan.seed + fold, folder / f"classifier{fold}.pt"
            classifier = train_classifier(
                examples,
                pasted,
                patients,
                spacing,
                steps=steps,
                seed=seed,
                checkpoint=checkpoint,
                device=device,
                body=body,
            )
            classifiers.append(classifier)
            unseen = [case for case in whole_scans if case.source.group in patients]
            held_out += [score_case(case, load(case), detect, [classifier], is_validation=False) for case in unseen]
    held_out += [score_case(case, load(case), detect, classifiers, is_validation=True) for case in validation]

    mass_network = None
    if plan.mass_steps:
        chests = [mass_channels(case, coarse_chest(load(case), window)) for case in (*whole_scans, *background)]
        mass_network = train_mass_network(
            chests, window, steps=plan.mass_steps, seed=plan.seed, checkpoint=folder / "masses.pt", device=device
        )

    stage = SecondStage(classifiers, mass_network).to(device)
    calibration = fit_calibration(held_out) if classifiers else (1.0, 0.0)
    stage.calibration.copy_(torch.tensor(calibration))
    threshold = choose_threshold(held_out, calibration)
    log.info("Threshold %s, from %d held-out whole scans", threshold, sum(case.is_whole_scan for case in held_out))
    return Trained(stage, threshold, held_out)

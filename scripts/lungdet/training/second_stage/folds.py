"""Trains the classifiers. Each leaves out other whole scans, on which false positives can then be counted."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn

from lungdet.errors import LungdetError
from lungdet.model.classifier import CropClassifier
from lungdet.records import Case
from lungdet.training.second_stage.classification import ClassifierObjective
from lungdet.training.second_stage.examples import Example
from lungdet.training.second_stage.loop import fit, seeded

log = logging.getLogger(__name__)


def held_out_patients(whole_scans: Sequence[Case], examples: Sequence[Example], folds: int) -> list[set[str]]:
    """For each classifier, the patients that it does not train on. None, if that would leave it without a class."""
    patients = sorted({case.source.group for case in whole_scans})
    parts = [set(patients[fold::folds] if folds > 1 else ()) for fold in range(folds)]
    return [part if len({one.is_nodule for one in examples if one.group not in part}) == 2 else set() for part in parts]


def train_classifier(
    examples: Sequence[Example],
    pasted: Sequence[Example],
    held_out: set[str],
    spacing_mm: np.ndarray,
    *,
    steps: int,
    seed: int,
    checkpoint: Path,
    device: torch.device,
    body: nn.Module | None = None,
) -> CropClassifier:
    """`body` is that of a `compact` detector, to start from."""
    examples, pasted = ([one for one in part if one.group not in held_out] for part in (examples, pasted))
    nodules = sum(one.is_nodule for one in examples)
    if not 0 < nodules < len(examples):
        raise LungdetError(
            f"The second stage needs nodules and false positives to train on, but the data gave {nodules} and "
            f"{len(examples) - nodules}. Add labelled scans, or train without a second stage."
        )
    counts = checkpoint.stem, nodules, len(pasted), len(examples) - nodules
    log.info("%s: %d nodules, %d pasted nodules and %d false positives", *counts)
    network = seeded(CropClassifier, seed).to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
    if body is not None:
        network.body.load_state_dict(body.state_dict())
    summary = np.array([(one.is_nodule, *one.image.shape) for one in (*examples, *pasted)], np.int64)
    objective = ClassifierObjective(network, examples, pasted, spacing_mm).to(device)
    fit(objective, steps=steps, seed=seed, checkpoint=checkpoint, fingerprint=hashlib.sha256(summary.data).hexdigest())
    return network

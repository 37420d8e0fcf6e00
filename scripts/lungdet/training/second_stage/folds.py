"""Trains the classifiers. Each leaves out other whole scans, on which false positives can then be counted."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from lungdet.errors import LungdetError
from lungdet.records import Case
from lungdet.second_stage.classifier import CROP_SIDE
from lungdet.training.loop import fit
from lungdet.training.second_stage.classification import ClassifierObjective
from lungdet.training.second_stage.examples import Example

log = logging.getLogger(__name__)

THRESHOLD_SCANS = 12  # with this many whole validation scans, no training scan is left out


def held_out_patients(
    whole_scans: Sequence[Case], examples: Sequence[Example], folds: int, wanted: int
) -> list[set[str]]:
    """For each classifier, the patients that it does not train on: `wanted` in all, if that leaves it both classes."""
    patients = sorted({case.source.group for case in whole_scans})[: max(wanted, 0)]
    parts = [set(patients[fold::folds] if folds > 1 else ()) for fold in range(folds)]
    return [part if len({one.is_nodule for one in examples if one.group not in part}) == 2 else set() for part in parts]


def train_classifier(
    network: nn.Module,
    examples: Sequence[Example],
    pasted: Sequence[Example],
    held_out: set[str],
    spacing_mm: np.ndarray,
    **options: Any,
) -> None:
    """`options` are those of `fit`."""
    examples, pasted = ([one for one in part if one.group not in held_out] for part in (examples, pasted))
    nodules = sum(one.is_nodule for one in examples)
    if not 0 < nodules < len(examples):
        raise LungdetError(
            f"The second stage needs nodules and false positives to train on, but the data gave {nodules} and "
            f"{len(examples) - nodules}. Add labelled scans, or use the detector without a second stage."
        )
    device = _checked_device(network)
    counts = options["checkpoint"].stem, nodules, len(pasted), len(examples) - nodules
    log.info("%s: %d nodules, %d pasted nodules and %d false positives", *counts)
    summary = np.array(
        [(one.is_nodule, *one.centre.round(), *one.image.shape) for one in (*examples, *pasted)], np.int64
    )
    objective = ClassifierObjective(network, examples, pasted, spacing_mm).to(device)
    fit(objective, fingerprint=hashlib.sha256(summary.data).hexdigest(), **options)


@torch.no_grad()
def _checked_device(network: nn.Module) -> torch.device:
    shape = (2, 1, *(CROP_SIDE,) * 3)
    requirement = f"classifier_def must be a module with parameters that takes {shape} crops to 2 logits"
    try:
        device = next(network.parameters()).device
        count = network.eval()(torch.zeros(shape, device=device)).numel()
    except (AttributeError, RuntimeError, StopIteration, TypeError, ValueError) as error:
        raise LungdetError(f"{requirement} ({error!r}).") from error
    if count != shape[0]:
        raise LungdetError(f"{requirement}, but it gave {count}.")
    return device

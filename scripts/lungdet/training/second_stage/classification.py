"""Trains the classifiers. Each leaves out other whole scans, on which false positives can then be counted."""

import hashlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from lungdet.errors import LungdetError
from lungdet.records import Case
from lungdet.second_stage.classifier import CROP_SIDE, crop_reach_mm, sample_crop
from lungdet.training.augment.intensity import add_noise, blend_neighbours, shift_density
from lungdet.training.loop import fit, run_network
from lungdet.training.second_stage.examples import Example

log = logging.getLogger(__name__)

_NODULES, _PASTED, _CROP_NEGATIVES, _SCAN_NEGATIVES = 11, 3, 11, 7  # in each batch
_LABEL_SMOOTHING = 0.01
_EASY_LOSS = 0.25  # an example with this loss is drawn twice as often as one with none
_MAX_LOSS = 1.0  # so that a wrong label cannot take over
_JITTER_SHARE, _JITTER_MM, _SIZE_JITTER = 0.07, 0.3, 0.15  # a little more than the detector's own errors
_TILT, _STRETCH, _ZOOM = 0.35, 0.07, 0.1
_THICK_PROB, _NOISE_PROB, _NOISE = 0.25, 0.4, 0.035
_LUNG_SHIFT, _TISSUE_SHIFT, _LEVELS = 0.025, 0.03, (0.12, 0.75)  # of the window


class ClassifierObjective(nn.Module):
    """Draws balanced batches, with hard examples more often, and returns the classifier's loss on them."""

    losses: Tensor

    def __init__(
        self,
        network: nn.Module,
        examples: Sequence[Example],
        pasted: Sequence[Example],
        spacing_mm: np.ndarray,
        precision: str = "fp32",
    ) -> None:
        super().__init__()
        self.network, self.examples, self.spacing_mm = network, [*examples, *pasted], spacing_mm
        self.precision = precision
        self.register_buffer("losses", torch.full((len(self.examples),), 0.3))
        self.weights = np.array([one.weight for one in self.examples])
        is_nodule, in_crop = np.array([(one.is_nodule, one.in_crop) for one in self.examples]).T
        is_pasted = np.arange(len(self.examples)) >= len(examples)
        # Shares are fixed by kind, so neither many crops nor one large scan crowd out the rest.
        self.pools = []
        for members, same_class, count in (
            (is_nodule & ~is_pasted, is_nodule, _NODULES),
            (is_pasted, is_nodule, _PASTED),
            (~is_nodule & in_crop, ~is_nodule, _CROP_NEGATIVES),
            (~is_nodule & ~in_crop, ~is_nodule, _SCAN_NEGATIVES),
        ):
            self.pools.append((np.flatnonzero(members if members.any() else same_class), count))
        self.seam_donors = np.flatnonzero(~is_nodule & in_crop)

    def forward(self, rng: np.random.Generator) -> Tensor:
        """The loss on one batch. It also updates each drawn example's running loss."""
        chances = self.weights * (_EASY_LOSS + self.losses.cpu().numpy().astype(np.float64))
        rows = np.concatenate([rng.choice(pool, n, p=chances[pool] / chances[pool].sum()) for pool, n in self.pools])
        batch = [self.examples[row] for row in rows]
        crops = torch.stack([self._crop(example, rng) for example in batch]).to(self.losses.device)
        targets = crops.new_tensor([example.is_nodule for example in batch])
        logits = run_network(self.network, self.precision, crops).flatten()
        plain = binary_cross_entropy_with_logits(logits.detach(), targets, reduction="none").clamp(max=_MAX_LOSS)
        unique, first = np.unique(rows, return_index=True)
        self.losses[unique] = (self.losses[unique] + plain[first]) / 2
        return binary_cross_entropy_with_logits(logits, targets + _LABEL_SMOOTHING * (1 - 2 * targets))

    def _crop(self, example: Example, rng: np.random.Generator) -> Tensor:
        image, centre = example.image, example.centre
        if len(self.seam_donors) and (example.is_nodule or not example.in_crop):
            image, centre = with_seams(example, self.examples[rng.choice(self.seam_donors)], self.spacing_mm)
        if rng.random() < _THICK_PROB:
            image = blend_neighbours(image.float(), 2, rng.uniform(0.15, 0.33))  # thicker slices
        centre = centre + rng.normal(0, _JITTER_MM + _JITTER_SHARE * example.diameter_mm, 3) / self.spacing_mm
        reach_mm = crop_reach_mm(example.diameter_mm * np.exp(rng.normal(0, _SIZE_JITTER)))
        turn = Rotation.from_euler("zxy", [rng.uniform(0, 2 * np.pi), *rng.normal(0, _TILT, 2)]).as_matrix()
        scale = rng.choice([-1, 1], 3) * np.exp(rng.normal(0, _STRETCH, 3) + rng.normal(0, _ZOOM))
        crop = sample_crop(image, centre, turn * scale * reach_mm / self.spacing_mm[:, None])
        return _vary_intensity(crop, rng)


def with_seams(example: Example, donor: Example, spacing_mm: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """The example's image, cut so that its faces are as near as the donor's, and its centre in that image.

    In crops, nodules are central and false positives are not. Without this, a mirror seam would mean "no nodule".
    """
    least = example.diameter_mm / 2 / spacing_mm
    low = np.round(example.centre - np.maximum(donor.centre, least)).clip(0).astype(int)
    high = np.round(example.centre + np.maximum(donor.image.shape - donor.centre, least + 1)).astype(int)
    return example.image[tuple(map(slice, low, high))], example.centre - low


def _vary_intensity(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Another depth of breath, dose of contrast agent and level of noise, for an image scaled to 0..1."""
    image = shift_density(image, rng.normal(0, _LUNG_SHIFT), rng.normal(0, _TISSUE_SHIFT), _LEVELS)
    if rng.random() < _NOISE_PROB:
        image = add_noise(image, rng.uniform(0, _NOISE), rng)
    return image.clamp_(0, 1)


def held_out_patients(
    whole_scans: Sequence[Case], examples: Sequence[Example], folds: int, wanted: int
) -> list[set[str]]:
    """For each classifier, the patients that it does not train on: `wanted` in all, if that leaves it both classes."""
    patients = sorted({case.source.group for case in whole_scans})[: max(wanted, 0)]
    held_out = []
    for fold in range(folds):
        part = set(patients[fold::folds])
        classes_left = {one.is_nodule for one in examples if one.group not in part}
        held_out.append(part if folds > 1 and len(classes_left) == 2 else set())
    return held_out


def train_classifier(
    network: nn.Module,
    examples: Sequence[Example],
    pasted: Sequence[Example],
    held_out: set[str],
    spacing_mm: np.ndarray,
    precision: str,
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
    summary = np.array([(e.is_nodule, *e.centre.round(), *e.image.shape) for e in (*examples, *pasted)], np.int64)
    objective = ClassifierObjective(network, examples, pasted, spacing_mm, precision).to(device)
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

"""Trains or fine-tunes the outline network and the type rule, and validates them."""

import copy
import hashlib
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch.optim.swa_utils import update_bn

from lungdet.devices import choose_precision, without_tf32
from lungdet.errors import LungdetError
from lungdet.labels.leakage import knows, traces
from lungdet.labels.study import Study
from lungdet.measurement.density import SOLID, TypeRule
from lungdet.measurement.measurer import Measurer
from lungdet.measurement.network import OutlineNetwork
from lungdet.measurement.outlines import equivalent_diameter_mm, volume_mm3
from lungdet.measurement.outlining import NoOutlineError, find_outline
from lungdet.measurement.weights import MeasurementWeights
from lungdet.scoring.agreement import dice
from lungdet.training.loop import fit, seeded
from lungdet.training.measurement.examples import Example, library_examples
from lungdet.training.measurement.intake import read_examples, split_by_patient
from lungdet.training.measurement.objective import OutlineObjective
from lungdet.training.measurement.textures import MIN_OF_EACH, SOLID_TEXTURE, fit_type_rule, read_textures

log = logging.getLogger(__name__)

CHECKPOINT_FILE = "measurement_checkpoint.pt"
_FROM_SCRATCH, _FINE_TUNING = (7000, 3e-3), (500, 5e-4)  # steps and learning rate
_STATISTICS_BATCHES = 100
_LENGTHS_MM = ((0, 9), (15, 45))  # of the nodules that set each of `OutlineNetwork.logit_shifts`
_MIN_NODULES, _MAX_NODULES = 30, 120
_TRIAL_SHIFT, _MAX_SHIFT = 0.3, 0.5


class MeasurementTrainer:
    """Trains the network that outlines findings on real and drawn nodules, and fits the rule for their type.

    Args:
        study: Scans with outlined nodules. Whole scans, also without outlines, are where masses are drawn.
        ckpt_dir: Where the checkpoint goes.
        start: The weights to fine-tune; None to train from scratch.
        steps: Of 8 crops each: 500 to fine-tune, else 7000. With 0, only the type rule is fitted.
        learning_rate: The peak: 0.0005 to fine-tune, else 0.003.
        types: A table of the nodules' types. Without one, the type rule is kept.
        library: A folder of more real nodules. Those of held-out patients are left out.
        val_share: The share of patients to validate on, if the study has no validation scans with outlines.
        max_shifts: The most that is added to the logits of small and of large nodules, to match the outlines' volume.
        device: Where the network runs.
        precision: Of training. With fp16 it is fp32. Measuring is always in fp32.
        seed: The same seed and data give the same weights on the same machine.
        resume: Continue from the checkpoint.
    """

    def __init__(
        self,
        study: Study,
        ckpt_dir: str | Path,
        *,
        start: MeasurementWeights | None = None,
        steps: int | None = None,
        learning_rate: float | None = None,
        types: str | Path | None = None,
        library: str | Path | None = None,
        val_share: float = 0.15,
        max_shifts: Sequence[float] = (_MAX_SHIFT, _MAX_SHIFT),
        device: str | torch.device = "cpu",
        precision: str = "auto",
        seed: int = 0,
        resume: bool = False,
    ) -> None:
        default_steps, default_rate = _FINE_TUNING if start else _FROM_SCRATCH
        self.steps = default_steps if steps is None else steps
        self.learning_rate = learning_rate or default_rate
        if type(self.steps) is not int or self.steps < (0 if start else 1):
            raise LungdetError(f"steps is {steps!r}. Give a whole number, of at least 1 to train from scratch.")
        if not self.steps and library:
            raise LungdetError("library is for training the network, but steps is 0. Leave it out.")
        self.study, self.checkpoint, self.start = study, Path(ckpt_dir) / CHECKPOINT_FILE, start
        self.types, self.library, self.val_share = types, library, val_share
        self.device, self.seed, self.resume = torch.device(device), seed, resume
        self.max_shifts, self.precision = max_shifts, choose_precision(precision, self.device)

    def run(self) -> MeasurementWeights:
        """Train and validate. If the Dice fell, the result keeps the network that it started from."""
        training, held_out_cases, held_out = split_by_patient(self.study, self.val_share, self.seed)
        textures = read_textures(Path(self.types), [*training, *held_out_cases]) if self.types else {}
        log.info("Reading %d training and %d validation scans.", len(training), len(held_out_cases))
        examples, backgrounds = read_examples(training, textures)
        validation = read_examples(held_out_cases, textures)[0]
        library = library_examples(Path(self.library), held_out) if self.library else []
        if not examples:
            raise LungdetError("Every outlined nodule is of a held-out patient. Give each patient to one section.")
        if library and not backgrounds:
            raise LungdetError("The training scans have no lung to paste the library's nodules into. Leave it out.")
        chests = sum(one.is_chest for one in backgrounds)
        log.info(
            "Training on %d nodules, %d from the library, and %d whole scans.", len(examples), len(library), chests
        )
        if not chests:
            log.warning(
                "No masses are drawn, as there is no whole scan to draw into. Add some with --extra_data_lists."
            )

        start = self.start or MeasurementWeights(seeded(OutlineNetwork, self.seed), TypeRule(), frozenset())
        if seen := sum(knows(start.patients, one.patient) for one in validation):
            log.warning("The starting weights have seen %d of the validation nodules' patients.", seen)
        dice_before = 0.0
        if self.start and validation:
            dice_before, figures = validate(Measurer(start, self.device), validation)
            log.info("Before training: %s", figures)
        network = copy.deepcopy(start.network).to(self.device, memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        if self.steps:
            objective = OutlineObjective(network, examples, library, backgrounds, self.precision)
            fit(
                objective,
                steps=self.steps,
                seed=self.seed,
                checkpoint=self.checkpoint,
                fingerprint=_fingerprint(start, [*examples, *library], len(backgrounds)),
                resume=self.resume,
                learning_rate=self.learning_rate,
            )
            if self.steps >= _STATISTICS_BATCHES:
                update_batch_norm(objective, np.random.default_rng(self.seed))
            calibrate(network, examples, self.max_shifts)
        rule = fit_type_rule(examples, start.rule)
        if self.types and rule is None:
            log.warning("The type rule is kept: fitting needs %d solid and as many subsolid nodules.", MIN_OF_EACH)
        from_library = (patient for one in library for patient in one.patient)
        patients = traces((case.source for case in training), [*start.patients, *from_library])
        weights = MeasurementWeights(network, rule or start.rule, frozenset(patients))
        if not validation:
            log.warning("Nothing was validated, as no patient was held out. Add patients, or raise --val_share.")
            return weights
        dice_after, figures = validate(Measurer(weights, self.device), validation)
        log.info("After training: %s", figures)
        if dice_after < dice_before:
            log.warning("Training did not improve the outlines, so the network that it started from is kept.")
            return replace(weights, network=start.network)
        return weights


def update_batch_norm(objective: OutlineObjective, rng: np.random.Generator) -> None:
    """Average the statistics over many batches. Those of the last few would shift every volume by chance."""
    with without_tf32(next(objective.parameters()).device):
        update_bn([rng] * _STATISTICS_BATCHES, objective)
    objective.eval()


def calibrate(
    network: OutlineNetwork, examples: Sequence[Example], max_shifts: Sequence[float] = (_MAX_SHIFT, _MAX_SHIFT)
) -> None:
    """Set the shifts at which the median volume error is 0. A size with too few nodules keeps its shift.

    Readers draw a little outside the edge that drawn nodules teach, so the network errs towards too small.
    """
    shifts = list(network.logit_shifts)
    for index, (shortest, longest) in enumerate(_LENGTHS_MM):
        group = [one for one in examples if shortest <= one.length_mm < longest]
        if len(group) < _MIN_NODULES:
            continue
        group = [group[n] for n in np.unique(np.linspace(0, len(group) - 1, _MAX_NODULES).astype(int))]
        plain, shifted = (_log_ratios(network, group, shift) for shift in (0.0, _TRIAL_SHIFT))
        if (usable := np.isfinite(plain + shifted)).sum() >= _MIN_NODULES:
            slope = max(np.median((shifted - plain)[usable]) / _TRIAL_SHIFT, 1e-3)
            shifts[index] = round(float(np.clip(-np.median(plain[usable]) / slope, -_MAX_SHIFT, max_shifts[index])), 2)
    network.logit_shifts = (shifts[0], shifts[1])
    log.info("Logits are shifted by %+.2f for small nodules and %+.2f for large ones.", *shifts)


def _log_ratios(network: OutlineNetwork, examples: Sequence[Example], shift: float) -> np.ndarray:
    """Of each measured volume to the reference's; NaN where there is no outline."""
    network.logit_shifts = (shift, shift)
    ratios = []
    for one in examples:
        try:
            outline = find_outline(network, one.scan, one.centre_mm, equivalent_diameter_mm(one.outline))
            ratios.append(volume_mm3(outline) / volume_mm3(one.outline))
        except NoOutlineError:
            ratios.append(np.nan)
    return np.log(ratios)


def validate(measurer: Measurer, examples: Sequence[Example]) -> tuple[float, str]:
    """The mean Dice, and the figures as a sentence. A nodule without an outline has Dice 0 and an error of 100%."""
    dices, errors, types = [], [], []
    for one in examples:
        (measured,) = measurer.measure(one.scan, np.r_[one.centre_mm, [equivalent_diameter_mm(one.outline)] * 3])
        dices.append(dice(measured.outline, one.outline) if measured.outline else 0.0)
        errors.append(abs((measured.volume_mm3 or 0) / volume_mm3(one.outline) - 1))
        if one.texture is not None:
            is_solid = one.texture > SOLID_TEXTURE
            types.append((is_solid, measured.type is not None and (measured.type == SOLID) == is_solid))
    text = f"mean Dice {np.mean(dices):.3f}, median volume error {np.median(errors):.1%}"
    if len({is_solid for is_solid, _ in types}) == 2:
        recalls = [np.mean([right for is_solid, right in types if is_solid == kind]) for kind in (True, False)]
        text += f", balanced accuracy of solid against subsolid {np.mean(recalls):.3f}"
    return float(np.mean(dices)), f"{text}, on {len(examples)} validation nodules."


def _fingerprint(start: MeasurementWeights, examples: Sequence[Example], backgrounds: int) -> str:
    digest = hashlib.sha256(str((sorted(start.patients), backgrounds)).encode())
    for one in examples:
        digest.update(one.scan.hu.tobytes() + one.outline.fraction.tobytes())
    return digest.hexdigest()

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy.special import expit, logit

from lungdet.errors import LungdetError
from lungdet.geometry import ellipsoid
from lungdet.records import Case, Findings, Source
from lungdet.second_stage.classifier import CropClassifier
from lungdet.second_stage.stage import Calibration, SecondStage
from lungdet.training import loop
from lungdet.training.second_stage import calibration
from lungdet.training.second_stage.calibration import HeldOut, calibrated, choose_threshold, fit_calibration, is_worse
from lungdet.training.second_stage.chests import coarse_chest, lumps_in_gas
from lungdet.training.second_stage.classification import ClassifierObjective, with_seams
from lungdet.training.second_stage.examples import (
    Example,
    TrainingVolume,
    detect_flipped,
    detect_mirrored,
    false_positives,
)

WINDOW = (-1024.0, 400.0)
LUNG, TISSUE = 0.12, 0.75


def case(name, nodules=(), excluded=()):
    return Case(Source(name, Path(name)), Findings.of(nodules), Findings.of(excluded))


def volume(image, spacing=2.0):
    return TrainingVolume(
        torch.from_numpy(image.astype(np.float32)), np.diag([spacing] * 3 + [1]), (), "", len(image) < 40
    )


def chest_image():
    """A body with one lung, over a hollow table."""
    image = np.zeros((80, 100, 64))
    image[4:76, 34:96] = TISSUE
    image[12:68, 42:88, 6:58] = LUNG
    image[4:76, 2:28] = TISSUE
    image[6:74, 4:26] = 0.02
    return image


def brightest(image):
    centre = torch.tensor(np.unravel_index(int(image.argmax()), image.shape), dtype=torch.float32)[None]
    return torch.cat([centre - 2, centre + 2], 1), torch.tensor([0.9])


def test_flipped_and_mirrored_detections_return_to_their_place():
    image = np.zeros((20, 24, 28))
    image[3, 7, 20] = 1
    assert detect_flipped(brightest, volume(image)).boxes.tolist() == [[6, 14, 40, 8, 8, 8]]
    assert detect_mirrored(brightest, volume(image), 4).boxes.tolist() == [[6, 14, 40, 8, 8, 8]]
    assert len(detect_mirrored(brightest, volume(image), 12)) == 0  # the first maximum is a mirror image


def test_only_certain_background_becomes_a_negative():
    labelled = case("a", [[10, 10, 10, 8, 8, 8]], [[30, 10, 10, -1, -1, -1]])
    centres = [(15, 10, 10), (30, 16, 10), (1, 30, 30), (40, 40, 40), (20, 30, 10), (20, 30, 30)]
    found = Findings.of([(*centre, 5, 5, 5) for centre in centres], scores=[0.9, 0.9, 0.9, 0.9, 0.03, 0.4])
    negatives = false_positives(labelled, volume(np.zeros((25, 25, 25))), found, np.array([[42.0, 40, 40]]))
    assert negatives.centres.tolist() == [[20, 30, 30]]


def test_a_nodule_gets_the_seams_of_a_false_positive_but_stays_whole():
    image = torch.rand(50, 50, 50)
    nodule = Example(image, np.array([25.0, 25, 25]), 16, True, 1, True, "a")
    donor = Example(image, np.array([10.0, 38, 4]), 5, False, 1, True, "b")
    cut, centre = with_seams(nodule, donor, np.ones(3))
    assert torch.equal(cut, image[15:, :37, 17:])
    assert centre.tolist() == [10, 25, 8]


def test_the_air_in_the_table_is_not_lung():
    points = coarse_chest(volume(chest_image()), WINDOW).lung_points
    assert len(points) * 4**3 == pytest.approx(112 * 92 * 104, rel=0.1)
    assert points[:, 1].min() > 80


def test_a_lump_in_bowel_gas_is_a_negative_and_one_in_the_lung_is_not():
    image = np.concatenate([np.repeat(chest_image()[:, :, :1], 40, 2), chest_image()], 2)
    image[30:46, 56:72, 8:24] = 0
    image[36:40, 62:66, 14:18] = image[36:40, 62:66, 70:74] = TISSUE
    centres = lumps_in_gas(coarse_chest(volume(image), WINDOW)).centres
    assert centres[0] == pytest.approx([75, 127, 31], abs=3)
    assert centres[:, 2].max() < 60


def held_out(hits, false, *, whole=True, detector_hits=()):
    both, alone = (
        SimpleNamespace(nodule_scores=np.array(h), false_scores=np.array(false)) for h in (hits, detector_hits)
    )
    return HeldOut(both, alone, whole, True)


def test_the_threshold_allows_one_false_positive_for_each_whole_scan():
    scans = [expit(false) for false in ([3, 1, -1], [0], [2])]
    assert choose_threshold(scans, (2.0, -1.0)) == 0.5  # the logit midway between 1 and 0
    assert choose_threshold(scans[:1], (1.0, 0.0)) == choose_threshold([], (1.0, 0.0)) == 0.3  # too few scans
    assert choose_threshold([[0.9], [], []], (1.0, 0.0)) == 0.02
    cases = [*(held_out([], false) for false in scans), held_out([], [0.99], whole=False)]
    assert calibrated(SecondStage((), None, WINDOW, Calibration(2.0, -1.0)), cases).threshold == 0.5


def test_too_few_nodules_keep_the_calibration_that_training_started_from():
    stage = SecondStage((), None, WINDOW, Calibration(1.5, -2.0))
    assert calibrated(stage, [held_out([0.9], [0.5, 0.4, 0.3])]).calibration == (1.5, -2.0)


def test_a_second_stage_that_loses_nodules_is_worse_and_one_that_loses_all_is_refused():
    def cases(hits):
        return [held_out(hits, np.linspace(0.4, 0.6, 30), detector_hits=[0.9] * 4) for _ in range(3)]

    stage = SecondStage((), None, WINDOW)
    good, poor = cases([0.9] * 4), cases([0.9, 0.9, 0.9, 0.1])
    assert [is_worse(good, None), is_worse(poor, None)] == [False, True]
    assert [is_worse(good, good), is_worse(good, poor), is_worse(poor, good)] == [False, False, True]
    with pytest.raises(LungdetError, match="none of the validation nodules"):
        calibrated(stage, cases([0.1] * 4))


def test_calibration_keeps_the_froc_curve_whole_and_otherwise_finds_the_true_log_odds(monkeypatch):
    rng = np.random.default_rng(0)
    hits, scans = expit(rng.normal(1, 1, 10_000)), list(expit(rng.normal(-1, 1, (100, 134))))
    slope, offset = fit_calibration(hits, scans)
    false = logit(np.concatenate(scans))
    assert (expit(slope * false + offset) >= 0.02).sum() / 100 == pytest.approx(24, abs=0.1)

    monkeypatch.setattr(calibration, "_REPORTED_PER_SCAN", 1)
    assert fit_calibration(hits, scans) == pytest.approx((2, np.log(1.34 / 134)), abs=0.1)


def test_the_classifier_learns_to_tell_balls_from_rods():
    def example(radii, is_nodule):
        image = LUNG + (TISSUE - LUNG) * ellipsoid((30, 30, 30), np.full(3, 15), np.array(radii))
        return Example(torch.from_numpy(image).half(), np.full(3, 15.0), 8, is_nodule, 1, True, "a")

    network = loop.seeded(CropClassifier, 0)
    objective = ClassifierObjective(network, [example((5, 5, 5), True), example((2, 2, 30), False)], [], np.ones(3))
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)
    for step in range(6):
        optimizer.zero_grad()
        (loss := objective(np.random.default_rng(step))).backward()
        optimizer.step()
    assert loss < 0.3  # chance is 0.68

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from lungdet.detector.detector import Detections
from lungdet.errors import LungdetError
from lungdet.geometry import ellipsoid, to_world
from lungdet.preprocess.volume import Volume
from lungdet.records import Event
from lungdet.second_stage.classifier import CropClassifier, sample_crop
from lungdet.second_stage.mass_network import MassNetwork, coarsen
from lungdet.second_stage.rescoring import apply_second_stage
from lungdet.second_stage.stage import Calibration, SecondStage

WINDOW = (-1024.0, 400.0)


def stage_of(classifiers=(), mass_network=None, **fields):
    return SecondStage(tuple(classifiers), mass_network, WINDOW, **fields)


def apply(stage, volume, found, threshold):
    return apply_second_stage(stage, volume, found, WINDOW, threshold)


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.unused = function, nn.Parameter(torch.zeros(1))

    def forward(self, images):
        return self.function(images)


def bright_centre():
    """Gives 4 to a crop with a bright centre, and -4 to a dark one."""
    return Formula(lambda crops: 8 * crops[:, 0, 11:13, 11:13, 11:13].mean((1, 2, 3)) - 4)


def bright_parts(*, as_mass):
    return Formula(lambda images: torch.cat([40 * images - 20 if as_mass else 0 * images - 20, 40 * images - 20], 1))


def volume_with(*balls, spacing=(1.0, 1.0, 1.0), extent_mm=176):
    """Each ball is a centre and a diameter in mm."""
    shape = tuple(round(extent_mm / step) for step in spacing)
    image = np.zeros(shape, np.float32)
    for centre, diameter in balls:
        image[ellipsoid(shape, np.divide(centre, spacing), diameter / 2 / np.array(spacing))] = 1
    return Volume(torch.from_numpy(image), np.diag([*spacing, 1]), (), "")


def detections(*rows, events=()):
    """Each row is a centre in voxels, a score and a class."""
    centres = torch.tensor([row[0] for row in rows], dtype=torch.float32).reshape(-1, 3)
    scores, labels = torch.tensor([row[1] for row in rows]), torch.tensor([row[2] for row in rows], dtype=torch.long)
    return Detections(torch.cat([centres - 4, centres + 4], 1), scores, labels, events)


def test_a_crop_reaches_along_its_axes_and_mirrors_at_the_edge():
    ramp = torch.arange(60.0)[None, :, None].expand(50, 60, 40)
    crop = sample_crop(ramp, np.array([25, 30.5, 20]), np.array([[0, 9, 0], [10, 0, 0], [0, 0, 8]]))[0]
    assert crop[[0, -1], 5, 7].tolist() == pytest.approx([20.5, 40.5], abs=1e-4)
    crop = sample_crop(ramp, np.array([25, 2, 20]), 10 * np.eye(3))[0]
    assert crop[3, 0, 3] == pytest.approx(7, abs=1e-4)  # index -8, mirrored at -0.5


def test_coarse_voxels_lie_where_their_affine_says():
    ramp = torch.arange(101.0)[:, None, None].expand(101, 12, 12)
    coarse, to_image = coarsen(ramp, np.array([0.7, 1.0, 2.5]))
    expected = to_image[0, 0] * np.arange(len(coarse)) + to_image[0, 3]
    assert coarse[1:-1, 0, 0].numpy() == pytest.approx(expected[1:-1], abs=1e-3)


def test_scores_are_the_calibrated_mean_of_both_logits_and_are_sorted_again():
    stage = stage_of([bright_centre()], calibration=Calibration(2.0, 1.0))
    found = detections(((90, 90, 90), 0.9, 0), ((30, 30, 30), 0.5, 1), ((60, 60, 60), 0.06, 0))
    result = apply(stage, volume_with(((30, 30, 30), 10)), found, 0.5)
    assert torch.logit(result.scores).tolist() == pytest.approx([0 + 4 + 1, np.log(9) - 4 + 1], abs=1e-3)
    assert result.labels.tolist() == [1, 0]
    assert torch.equal(result.boxes, found.boxes[[1, 0]])


@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (0.9, 1.5, 2.5)])
def test_a_mass_is_one_detection_of_its_size_that_replaces_those_on_it(spacing):
    volume = volume_with(((50, 60, 70), 64), ((110, 20, 20), 16), spacing=spacing)
    on_mass, elsewhere = (np.divide(centre, spacing).tolist() for centre in ((70, 60, 70), (110, 20, 20)))
    found = detections((elsewhere, 0.8, 0), (on_mass, 0.3, 1))
    result = apply(stage_of([], bright_parts(as_mass=True)), volume, found, 0.5)
    assert result.labels.tolist() == [1, 0]
    assert to_world(result.boxes.numpy(), volume.affine)[0] == pytest.approx([50, 60, 70, 64, 64, 64], abs=2)
    assert result.events == ()


def test_a_large_opacity_gives_a_warning_unless_a_finding_covers_it():
    stage, volume = stage_of([], bright_parts(as_mass=False)), volume_with(((50, 60, 70), 60), ((110, 20, 20), 24))
    (event,) = apply(stage, volume, detections(((50, 60, 70), 0.9, 0)), 0.5).events
    assert (event.kind, event.status) == ("unexplained_opacity", "ok")
    assert event.details["volume_ml"] == pytest.approx(113, rel=0.08)
    assert event.details["centre_mm"] == pytest.approx([50, 60, 70], abs=1)

    covering = Detections(torch.tensor([[20.0, 30, 40, 80, 90, 100]]), torch.tensor([0.6]), torch.tensor([0]), ())
    assert apply(stage, volume, covering, 0.5).events == ()
    assert len(apply(stage, volume, covering, 0.7).events) == 1


def test_a_scan_without_detections_still_gets_its_mass():
    stage = stage_of([bright_centre()], bright_parts(as_mass=True))
    assert len(apply(stage, volume_with(((64, 64, 64), 50)), detections(), None).scores) == 1
    assert len(apply(stage, volume_with(), detections(), None).scores) == 0


@pytest.mark.parametrize(
    "stage",
    [
        stage_of([Formula(lambda crops: crops.mean((1, 2, 3, 4)) * np.nan)]),
        stage_of([Formula(lambda crops: torch.full((len(crops),), -9.0))]),
        stage_of([], Formula(lambda images: images.repeat(1, 2, 1, 1, 1) * np.nan)),
        stage_of([], Formula(lambda images: images * 0 - torch.tensor([8, 9]).view(2, 1, 1, 1))),
    ],
)
def test_a_broken_second_stage_never_looks_like_a_healthy_scan(stage):
    found = detections(*(((10 * n, 30, 30), 0.9, 0) for n in range(1, 11)))
    (event,) = apply(stage, volume_with(((30, 30, 30), 10)), found, 0.5).events
    assert (event.kind, event.status) == ("second_stage_output", "degenerate")


def test_the_detections_of_a_degenerate_detector_are_left_alone():
    found = detections(((30, 30, 30), 0.5, 0), events=(Event("constant_scores", "", "degenerate"),))
    assert apply(stage_of([bright_centre()]), volume_with(), found, 0.5) is found


def test_the_networks_get_their_own_window_whatever_the_detector_has():
    volume, found = volume_with(((30, 30, 30), 10)), detections(((30, 30, 30), 0.5, 0))
    result = apply_second_stage(stage_of([bright_centre()]), volume, found, (-1024, -312))
    assert result.scores.tolist() == pytest.approx([0.5], abs=1e-3)  # -312 HU is the middle of its own window


def test_weights_entries_load_again_and_damaged_ones_are_refused():
    stage = stage_of([CropClassifier(), CropClassifier()], MassNetwork(), threshold=0.3, patients=("a",))
    entries = stage.entries()
    loaded = SecondStage.from_entries(entries, "a.pt")
    torch.testing.assert_close(loaded.networks.state_dict(), stage.networks.state_dict(), atol=1e-4, rtol=1e-3)
    assert (loaded.threshold, loaded.patients, loaded.window_hu) == (0.3, ("a",), WINDOW)
    assert loaded.mass_network(torch.zeros(1, 1, 9, 16, 5)).shape == (1, 2, 9, 16, 5)

    first = next(iter(entries))
    poisoned = SecondStage.from_entries(entries | {first: entries[first] + np.inf}, "a.pt")
    assert "in its weights" in apply(poisoned, volume_with(), detections(), None).faults[0].message
    for changed, cause in (
        ({name: value for name, value in entries.items() if name != first}, "does not fit"),
        (entries | {"second_stage.recipe": torch.zeros(3, dtype=torch.uint8)}, "is damaged"),
        (stage_of(calibration=Calibration(-1.0, 0.0)).entries(), "is damaged"),
        (stage_of(threshold=2).entries(), "is damaged"),
        (stage_of([bright_centre()]).entries(), "has a custom classifier"),
    ):
        with pytest.raises(LungdetError, match=rf"a\.pt {cause}"):
            SecondStage.from_entries(changed, "a.pt")


def chest_with_an_arm():
    """At 2 mm: a body with two lungs, and a bright ball beside it."""
    image = np.zeros((200, 90, 90), np.float32)
    image[5:145, 5:85] = 0.7
    image[15:70, 15:75, 30:80] = image[80:135, 15:75, 30:80] = 0.12
    image[ellipsoid(image.shape, np.array([180, 45, 45]), np.full(3, 14))] = 1
    return Volume(torch.from_numpy(image), np.diag([2, 2, 2, 1.0]), (), "")


def test_what_lies_far_from_the_lungs_loses_score_unless_the_lungs_are_in_doubt():
    stage = stage_of([Formula(lambda crops: crops[:, 0, 12, 12, 12] / 1000)], Formula(arm_as_mass))
    volume, found = (
        chest_with_an_arm(),
        detections(((40, 40, 50), 0.5, 0), ((14, 40, 50), 0.5, 0), ((40, 40, 8), 0.5, 0)),
    )
    assert torch.logit(apply(stage, volume, found, 0.5).scores).tolist() == pytest.approx([0, 0, -2], abs=0.01)
    doubted = replace(volume, events=(Event("one_lung", ""),))
    assert apply(stage, doubted, found, 0.5).scores.tolist() == pytest.approx([1, 0.5, 0.5, 0.5], abs=0.02)


def arm_as_mass(images):
    return (100 * (images - 0.85)).repeat(1, 2, 1, 1, 1)


@pytest.mark.parametrize(
    ("mass_probability", "findings", "warnings"), [(0.95, 1, 0), (0.6, 1, 1), (0.4, 0, 1), (0.1, 0, 1)]
)
def test_an_opacity_that_is_partly_like_a_mass_gets_a_warning(mass_probability, findings, warnings):
    network = Formula(lambda images: torch.cat([mass_probability * images, images], 1).logit(eps=1e-6))
    result = apply(stage_of([], network), volume_with(((50, 60, 70), 60)), detections(), 0.5)
    assert (len(result.scores), len(result.events)) == (findings, warnings)

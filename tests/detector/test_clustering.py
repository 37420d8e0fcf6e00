import itertools

import numpy as np
import pytest
import torch
from scipy import ndimage

from lungdet.detector.clustering import cluster_boxes
from lungdet.detector.detector import Detections
from lungdet.detector.flips import detect_with_flips
from lungdet.preprocess.volume import Volume
from lungdet.records import Event
from tests.running import identical


def cubes(*rows, events=()):
    """Each row is the x where a cube of 10 voxels starts, its score and its label."""
    x, scores, labels = torch.tensor(rows).reshape(-1, 3).T.float()
    boxes = torch.stack([x, 0 * x, 0 * x, x + 10, 0 * x + 10, 0 * x + 10], 1)
    return Detections(boxes, scores, labels.long(), events)


def crowded(seed, count=40):
    """Many boxes overlap, and many scores are equal."""
    rng = np.random.default_rng(seed)
    low, scores = rng.uniform(0, 30, (count, 3)), np.sort(rng.choice([0.02, 0.3, 0.77, 1], count))[::-1]
    boxes = torch.tensor(np.c_[low, low + rng.uniform(2, 15, (count, 3))]).float()
    return Detections(boxes, torch.tensor(scores.copy()).float(), torch.tensor(rng.integers(2, size=count)), ())


def test_a_cluster_has_the_mean_score_and_the_weighted_box():
    fused = cluster_boxes([cubes((0, 0.9, 0), (50, 0.6, 0)), cubes((2, 0.6, 0), (50, 0.3, 1)), cubes()], 0.1)
    assert fused.scores.tolist() == pytest.approx([1.5 / 3, 0.6 / 3, 0.3 / 3])
    assert fused.labels.tolist() == [0, 0, 1]
    weight = 0.6 * 8 / 12  # its score times its overlap
    assert fused.boxes[:, 0].tolist() == pytest.approx([2 * weight / (0.9 + weight), 50, 50])


def test_a_set_has_one_say_in_a_cluster_and_faint_clusters_are_dropped():
    fused = cluster_boxes([cubes((0, 0.8, 0), (90, 0.03, 0)), cubes((4, 0.6, 0), (-5, 0.4, 0))], 0.1)
    assert fused.scores.tolist() == pytest.approx([0.7, 0.2])


def test_votes_count_as_copies():
    a, b = cubes((0, 0.8, 0), (30, 0.5, 0)), cubes((3, 0.4, 0), (60, 0.9, 0))
    torch.testing.assert_close(vars(cluster_boxes([a, b], 0.1, [2, 1])), vars(cluster_boxes([a, a, b], 0.1)))


@pytest.mark.parametrize("copies", [1, 2, 3, 7])
def test_copies_of_one_set_give_that_set(copies):
    assert identical(vars(cluster_boxes([crowded(copies)] * copies, 0.05)), vars(crowded(copies)))


def test_the_order_of_the_sets_does_not_matter():
    first, *others = (cluster_boxes(sets, 0.05) for sets in itertools.permutations(map(crowded, range(3))))
    assert len(first.scores) < 100
    assert all(identical(vars(first), vars(other)) for other in others)


def bright_box(volume):
    """An exact detector. A box reaches half a voxel beyond its outermost voxels' centres."""
    (sides,) = ndimage.find_objects(volume.image.numpy().astype(int))
    box = [side.start - 0.5 for side in sides] + [side.stop - 0.5 for side in sides]
    return Detections(torch.tensor([box]), torch.tensor([0.8]), torch.tensor([0]), ())


@pytest.fixture
def volume():
    image = torch.zeros(21, 14, 9)
    image[2:5, 8:13, 1:3] = 1
    return Volume(image, np.diag([-1.0, -2, 3, 1]), (), "")


def test_mirrored_passes_are_mapped_back_exactly(volume):
    places = []

    def detect(mirrored):
        found = bright_box(mirrored)
        places.append((found.boxes, mirrored.affine @ [*(found.boxes[0, :3] + found.boxes[0, 3:]) / 2, 1]))
        return found

    assert identical(vars(detect_with_flips(detect, volume, 0.05)), vars(bright_box(volume)))
    assert len({str(boxes) for boxes, _ in places}) == 8
    np.testing.assert_allclose([centre_mm for _, centre_mm in places], [[-3, -20, 4.5, 1]] * 8)


def test_an_unusable_mirrored_pass_is_left_out_but_not_the_plain_one(volume):
    broken = cubes(events=(Event("nonfinite_output", "NaN.", "degenerate"),))
    found = detect_with_flips(lambda one: broken if one.affine[2, 2] < 0 else bright_box(one), volume, 0.05)
    assert found.scores.tolist() == pytest.approx([0.8])
    assert [(e.kind, e.status, e.details["passes"]) for e in found.events] == [("flips_left_out", "recovered", 4)]
    assert detect_with_flips(lambda one: broken if one is volume else bright_box(one), volume, 0.05) is broken

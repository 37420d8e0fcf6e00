import itertools

import pytest
import torch

from lungdet.detector.architectures import ARCHITECTURES
from lungdet.detector.matchers import MATCHERS, MatchInputs, hungarian
from lungdet.ops import AnchorGrid

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
NODULE = [301.3, 9.2, 5.1, 306.2, 14.4, 9.9]  # far out, where bf16 can no longer tell voxels apart
GRIDS = ARCHITECTURES["compact"].recipe.grids((320, 16, 16))


def inputs(boxes, logit=0.0, delta=0.0, dtype=torch.float32, grids=GRIDS):
    anchors, boxes = torch.cat([grid.boxes() for grid in grids]), torch.tensor(boxes).reshape(-1, 6)
    logits, deltas = (torch.full((len(anchors), n), value, dtype=dtype) for n, value in ((1, logit), (6, delta)))
    return MatchInputs(boxes, torch.zeros(len(boxes), dtype=torch.long), grids, anchors, logits, deltas)


@pytest.mark.parametrize("name", MATCHERS)
@pytest.mark.parametrize("value", [0.0, 60000.0, -60000.0, torch.inf, -torch.inf, torch.nan])
def test_any_prediction_in_any_precision_gives_the_same_valid_assignment(name, value):
    assignments = []
    for dtype in DTYPES:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            anchors, boxes = MATCHERS[name](inputs([NODULE], value, value, dtype))
        assignments.append(anchors.tolist())
        assert boxes.tolist() == [0] * len(anchors) != []
        chosen = inputs([NODULE]).anchors[anchors]
        assert ((chosen[:, :3] < torch.tensor(NODULE[3:])) & (chosen[:, 3:] > torch.tensor(NODULE[:3]))).all()
    assert assignments[0] == assignments[1] == assignments[2]


@pytest.mark.parametrize("name", MATCHERS)
@pytest.mark.parametrize("other", [[5.0, 5, 5, 9, 9, 5], [900.0, 0, 0, 905, 5, 5], [9.0, 9, 9, 5, 5, 5]])
def test_a_box_that_overlaps_nothing_gets_nothing(name, other):
    assert set(MATCHERS[name](inputs([other, NODULE]))[1].tolist()) == {1}
    assert MATCHERS[name](inputs([other]))[0].tolist() == MATCHERS[name](inputs([]))[0].tolist() == []


@pytest.mark.parametrize(("name", "owners"), [("atss", {0}), ("hungarian", {0, 1})])
def test_duplicates_never_share_an_anchor(name, owners):
    anchors, boxes = MATCHERS[name](inputs([NODULE, NODULE]))
    assert len(anchors.unique()) == len(anchors)
    assert set(boxes.tolist()) == owners


def test_hungarian_finds_the_best_of_all_pairings():
    row = [AnchorGrid((4, 1, 1), (4, 4, 4), ((4, 4, 4),))]  # anchors from -2 to 2, 2 to 6, ...
    spans = [(1.0, 5.0), (2.5, 6.5), (5.5, 9.5)]  # the first two both like the second anchor best

    def iou(span, anchor):
        shared = max(0, min(span[1], 4 * anchor + 2) - max(span[0], 4 * anchor - 2))
        return shared / (8 - shared) or -99

    best = max(itertools.permutations(range(4), 3), key=lambda anchors: sum(map(iou, spans, anchors)))
    anchors, boxes = hungarian(inputs([[low, -2, -2, high, 2, 2] for low, high in spans], grids=row))
    assert tuple(anchors[boxes.argsort()].tolist()) == best == (0, 1, 2)

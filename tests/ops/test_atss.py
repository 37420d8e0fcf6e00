import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.apps.detection.utils.ATSS_matcher import ATSSMatcher

from lungdet.ops import AnchorGrid, atss_assign
from tests.ops import reference
from tests.ops.cases import any_box, as_boxes, every_dtype, pyramid, random_boxes

GRIDS = pyramid((12, 10, 14), (6, 5, 7), (3, 3, 4), origin=(2, 2, 1))


def pairs(assignment):
    assert [indices.dtype for indices in assignment] == [torch.int64] * 2
    return list(zip(*(indices.tolist() for indices in assignment), strict=True))


@every_dtype
@settings(max_examples=7)
@given(
    boxes=st.lists(any_box(), max_size=3),
    shape=st.tuples(*[st.integers(1, 6)] * 3),
    candidates=st.sampled_from([4, 1, 3]),
)
def test_atss_matches_a_search_of_every_anchor(run, dtype, boxes, shape, candidates):
    grids = pyramid(shape, (2, 1, 1), origin=(-2, 0, 0.5))
    actual = run(atss_assign, as_boxes(boxes, dtype), grids, candidates=candidates)
    assert pairs(actual) == reference.atss(boxes, grids, candidates)


@pytest.mark.parametrize("candidates", [4, 9])
def test_atss_matches_monai_on_ordinary_boxes(run, candidates):
    boxes = random_boxes(10, extent=(48.0, 40.0, 28.0), sides=(3, 24), seed=candidates)
    boxes[-1] = boxes[0] + 0.3  # two boxes compete for the same anchors
    anchors, cells = torch.cat([grid.boxes() for grid in GRIDS]), [math.prod(grid.shape) for grid in GRIDS]
    _, matches = ATSSMatcher(candidates, center_in_gt=False)(boxes, anchors, cells, 3)
    expected = [(anchor, box) for anchor, box in enumerate(matches.tolist()) if box >= 0]
    assert pairs(run(atss_assign, boxes, GRIDS, candidates=candidates)) == expected


def test_equally_near_cells_go_to_the_lower_index(run):
    row = [AnchorGrid((8, 1, 1), (4, 4, 4), ((4, 4, 4),))]
    assert pairs(run(atss_assign, as_boxes([[8, -2, -2, 12, 2, 2]]), row, candidates=1)) == [(2, 0)]


def test_unusable_boxes_and_duplicates_get_no_anchors_and_do_not_affect_others(run):
    good = [5, 6, 7, 12, 13, 14]
    flat, inverted, distant = [5, 6, 7, 12, 13, 7], [12, 13, 7, 5, 6, 14], [900, 900, 900, 909, 909, 909]
    boxes = as_boxes([flat, inverted, distant, [math.nan, *good[1:]], [*good[:5], math.inf], good, good])
    expected = [(anchor, 5) for anchor, _ in reference.atss([good], GRIDS, 4)]
    assert expected
    assert pairs(run(atss_assign, boxes, GRIDS)) == expected


def test_a_box_gets_its_best_candidates_when_none_reaches_the_threshold(run):
    # The IoUs are 1/4, 1/4, 1/4 and 0, whose mean plus deviation is 5/16.
    row = [AnchorGrid((4, 1, 1), (4, 4, 4), ((4, 4, 4),))]
    assert pairs(run(atss_assign, as_boxes([[-6, -2, -2, 10, 2, 2]]), row)) == [(0, 0), (1, 0), (2, 0)]


def test_atss_never_builds_the_anchors(run):
    huge = [AnchorGrid((2000, 2000, 2000), (4, 4, 4), ((4, 4, 4),))]
    assert pairs(run(atss_assign, as_boxes([[7994] * 3 + [7998] * 3]), huge)) == [(2000**3 - 1, 0)]


def test_the_threshold_uses_the_sample_deviation(run):
    # Overlaps of 4, 2.875, 0, 0, 0 and 0 put it at 2.96. The population standard deviation would put it at 2.80.
    row = [AnchorGrid((6, 1, 1), (4, 4, 4), ((4, 4, 4),))]
    assert pairs(run(atss_assign, as_boxes([[-2, -2, -2, 4.875, 2, 2]]), row, candidates=6)) == [(0, 0)]

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data.box_utils import batched_nms

from lungdet.ops import nms
from tests.ops import reference
from tests.ops.cases import NONFINITE, any_box, as_boxes, every_dtype, noise, random_boxes

findings = st.tuples(any_box(), st.sampled_from([0.5, 0.25, 1, 0.75, 0.0, -0.0, -2, *NONFINITE]), st.integers(0, 1))


@every_dtype
@given(
    rows=st.lists(findings, max_size=12),
    threshold=st.sampled_from([0.125, 0, 0.25, 1]),
    max_boxes=st.sampled_from([None, 3, 50, 1, 0]),
)
def test_nms_matches_the_reference_on_any_boxes(run, dtype, rows, threshold, max_boxes):
    boxes, scores, labels = ([row[column] for row in rows] for column in range(3))
    arguments = as_boxes(boxes, dtype), torch.tensor(scores, dtype=dtype), threshold
    kept = run(nms, *arguments, labels=torch.tensor(labels, dtype=torch.int32), max_boxes=max_boxes)
    assert kept.dtype == torch.int64
    assert kept.tolist() == reference.nms(boxes, scores, threshold, labels)[:max_boxes]


def test_a_suppressed_box_suppresses_nothing(run):
    chain = as_boxes([[x, 0, 0, x + 4, 1, 1] for x in (0, 2, 4)])
    assert run(nms, chain, torch.tensor([0.9, 0.8, 0.7]), 0.2).tolist() == [0, 2]


def test_an_overlap_equal_to_the_threshold_is_allowed(run):
    halves = as_boxes([[0, 0, 0, 2, 1, 1], [0, 0, 0, 1, 1, 1]])
    assert run(nms, halves, torch.ones(2), 0.5).tolist() == [0, 1]
    assert run(nms, halves.double(), torch.ones(2), 0.5 - 1e-12).tolist() == [0]


def test_classes_do_not_suppress_each_other_at_negative_coordinates(run):
    copies = as_boxes([[-9, -9, -9, -1, -1, -1]] * 3)
    assert run(nms, copies, torch.ones(3), 0.1, labels=torch.tensor([0, 1, 0])).tolist() == [0, 1]


@pytest.mark.parametrize("value", NONFINITE)
def test_nonfinite_boxes_and_scores_are_not_kept_and_do_not_suppress(run, value):
    boxes = as_boxes([[0, 0, 0, 4, 4, 4], [0, 0, 0, 4, 4, value], [0, 0, 0, 4, 4, 4]])
    assert run(nms, boxes, torch.tensor([value, 0.9, 0.1]), 0.2).tolist() == [2]


@pytest.mark.parametrize("max_boxes", [20, None])
def test_nms_over_several_chunks_matches_monai(run, max_boxes):
    boxes, scores = random_boxes(2100, extent=19.0, sides=(9, 14)), noise(2100)
    labels = (noise(2100, seed=1) > 0).long()
    boxes[scores.argmin()] += 50  # so that the very last box is kept
    expected = batched_nms(boxes + 10, scores, labels, 0.125, max_boxes or -1)
    assert run(nms, boxes + 10, scores, 0.125, labels=labels, max_boxes=max_boxes).tolist() == expected.tolist()


def test_every_kept_box_suppresses_its_copies_in_later_chunks(run):
    boxes = as_boxes([[x, 0, 0, x + 1, 1, 1] for x in range(40)] * 27)
    assert run(nms, boxes, torch.ones(len(boxes)), 0.5).tolist() == list(range(40))

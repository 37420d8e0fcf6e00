import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lungdet.ops import box_iou, giou_loss
from tests.ops import reference
from tests.ops.backends import giou_with_gradients
from tests.ops.cases import NONFINITE, any_box, as_boxes, every_dtype, noise, random_boxes


def assert_matches(actual, expected, dtype):
    wide, tolerance = (torch.float64, 1e-13) if dtype == torch.float64 else (torch.float32, 5e-7)
    expected = torch.tensor(expected, dtype=wide).reshape(actual.shape)
    assert_close(actual, expected, rtol=0, atol=tolerance, equal_nan=True)


def test_iou_and_giou_of_simple_boxes(run):
    a, b = as_boxes([[0, 0, 0, 2, 2, 2]] * 3), as_boxes([[0, 0, 0, 2, 2, 2], [1, 0, 0, 3, 2, 2], [4, 0, 0, 6, 2, 2]])
    assert_close(run(box_iou, a[:1], b), torch.tensor([[1, 1 / 3, 0]]))
    assert_close(run(giou_loss, a, b), torch.tensor([0, 2 / 3, 4 / 3]))


@every_dtype
@given(a=st.lists(any_box(), max_size=9), b=st.lists(any_box(), max_size=9))
@example(a=[[0, 0, 0, 1, 1, 1]], b=[])
@example(a=[[0, 0, 0, 256, 256, 256]], b=[[0, 0, 0, 128, 256, 256]])  # volumes beyond float16
def test_iou_matches_the_reference_on_any_boxes(run, dtype, a, b):
    actual = run(box_iou, as_boxes(a, dtype), as_boxes(b, dtype))
    assert actual.shape == (len(a), len(b))
    assert_matches(actual, [[reference.iou(p, q) for q in b] for p in a], dtype)


@every_dtype
def test_iou_over_several_tiles_is_bitwise_equal_on_every_back_end(run, dtype):
    a, b = random_boxes(70).to(dtype), random_boxes(37, seed=1).to(dtype)
    actual = run(box_iou, a, b)
    assert_matches(actual, [[reference.iou(p, q) for q in b.tolist()] for p in a.tolist()], dtype)
    assert torch.equal(actual, box_iou(a, b))


def test_boxes_whose_volume_is_out_of_range_overlap_nothing(run):
    boxes = as_boxes([[0, 0, 0, 1e20, 1e20, 1e20], [0, 0, 0, 1e-20, 1e-20, 1e-20]])
    assert run(box_iou, boxes, boxes).tolist() == [[0, 0], [0, 0]]


@every_dtype
@settings(max_examples=10)
@given(pairs=st.lists(st.tuples(any_box(), any_box()), max_size=9))
def test_giou_matches_the_reference_and_autograd_on_any_boxes(run, dtype, pairs):
    a, b = (as_boxes([pair[side] for pair in pairs], dtype) for side in range(2))
    weights = noise(len(pairs))
    loss, *gradients = run(giou_with_gradients, a, b, weights)
    assert_matches(loss, [reference.giou_loss(*pair) for pair in pairs], dtype)
    # Finite differences are undefined where faces coincide, so the kernel is compared with autograd.
    assert_close(gradients, giou_with_gradients(a, b, weights)[1:], equal_nan=True)


@every_dtype
def test_giou_gradients_match_finite_differences(run, dtype):
    a, b = random_boxes(150, extent=9.0).to(dtype), random_boxes(150, extent=9.0, seed=1).to(dtype)
    smooth = (a[:, :, None] != b[:, None, :]).flatten(1).all(dim=1)
    a, b, weights = a[smooth], b[smooth], noise(int(smooth.sum()))
    _, *gradients = run(giou_with_gradients, a, b, weights)
    for actual, (own, other) in zip(gradients, [(a, b), (b, a)], strict=True):
        expected = torch.tensor(list(map(reference.giou_gradient, own.tolist(), other.tolist())), dtype=torch.float64)
        assert_close(actual, (expected * weights[:, None]).to(dtype), atol=1e-7, rtol=8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("value", NONFINITE)
def test_a_nonfinite_coordinate_makes_only_its_own_pair_nan(run, value):
    predicted, target = random_boxes(7), random_boxes(7, seed=1)
    predicted[:6].fill_diagonal_(value)
    for result in run(giou_with_gradients, predicted, target, torch.ones(7)):
        assert result[:6].isnan().all()
        assert result[6].isfinite().all()

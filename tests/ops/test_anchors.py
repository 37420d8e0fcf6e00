import pytest
import torch
from monai.apps.detection.utils.box_coder import BoxCoder
from torch.testing import assert_close

from lungdet.ops import AnchorGrid, decode_boxes, encode_boxes
from tests.ops import reference
from tests.ops.cases import NONFINITE, SIZES, noise, random_boxes


def test_anchors_are_ordered_by_x_then_y_then_z_then_size():
    grid = AnchorGrid((2, 3, 4), (4, 4, 2), SIZES, (2, 1.5, -1))
    assert len(grid) == 72
    assert_close(grid.boxes(), torch.tensor([reference.corners(*anchor) for anchor in reference.anchors(grid)]))


def test_coding_follows_monai_including_the_limit_on_size():
    coder, boxes, anchors, deltas = BoxCoder([1] * 6), random_boxes(50), random_boxes(50, seed=1), noise(50, 6) * 3
    assert deltas[:, 3:].max() > 5
    assert_close(encode_boxes(boxes, anchors), coder.encode_single(boxes, anchors))
    assert_close(decode_boxes(deltas, anchors), coder.decode_single(deltas, anchors))


def test_decoding_is_differentiable():
    deltas = (noise(5, 6).double() * 3).requires_grad_()
    assert torch.autograd.gradcheck(decode_boxes, (deltas, random_boxes(5)))


def test_half_precision_deltas_do_not_move_a_distant_box():
    anchors = random_boxes(5) + 500
    assert_close(decode_boxes(torch.zeros(5, 6, dtype=torch.bfloat16), anchors), anchors)


@pytest.mark.parametrize("value", NONFINITE)
def test_a_nonfinite_delta_never_decodes_to_a_finite_box(value):
    deltas = torch.zeros(6, 6).fill_diagonal_(value)
    assert not decode_boxes(deltas, random_boxes(6)).isfinite().all(dim=1).any()

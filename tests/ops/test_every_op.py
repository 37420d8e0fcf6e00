"""What all the ops have in common."""

import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from lungdet.errors import LungdetError
from lungdet.ops import AnchorGrid, atss_assign, backend, box_iou, giou_loss, nms, select_boxes
from tests.ops.backends import giou_with_gradients, under_autocast
from tests.ops.cases import noise, pyramid, random_boxes

BOXES, SCORES = random_boxes(4, extent=6.0), noise(4)
GRID = pyramid((3, 2, 4))[0]
LOGITS, DELTAS = noise(3, 3, 2, 4), noise(18, 3, 2, 4)
SETTINGS = {"threshold": 0.5, "max_boxes": 9, "image_size": (12, 8, 8)}
CALLS = {
    "iou": (box_iou, (BOXES, BOXES + 1), {}),
    "giou": (giou_with_gradients, (BOXES, BOXES + 1, SCORES), {}),
    "atss": (atss_assign, (BOXES, [GRID]), {}),
    "select": (select_boxes, (LOGITS, DELTAS, GRID), SETTINGS),
    "nms": (nms, (BOXES, SCORES, 0.1), {}),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_autocast_changes_nothing(run, name, dtype):
    op, args, kwargs = CALLS[name]
    assert_close(run(under_autocast, dtype, op, *args, **kwargs), run(op, *args, **kwargs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: box_iou(BOXES[:, :4], BOXES), r"a must have shape \(N, 6\), not \(4, 4\)"),
        (lambda: box_iou(BOXES, BOXES[0]), r"b must have shape \(M, 6\), not \(6,\)"),
        (lambda: box_iou(BOXES.numpy(), BOXES), "a must be a tensor, not ndarray"),
        (lambda: box_iou(BOXES, BOXES.to("meta")), "a on cpu, b on meta"),
        (lambda: giou_loss(BOXES, BOXES[:1]), r"target must have shape \(4, 6\)"),
        (lambda: nms(BOXES, SCORES[:3], 0.1), r"scores must have shape \(4,\)"),
        (lambda: nms(BOXES, SCORES, 0.1, labels=torch.zeros(4, 1)), "labels must have shape"),
        (lambda: nms(BOXES, SCORES, torch.nan), "iou_threshold must be between 0 and 1, not nan"),
        (lambda: nms(BOXES, SCORES, 0.1, max_boxes=-1), "max_boxes must be at least 0, not -1"),
        (lambda: atss_assign(BOXES[None], [GRID]), "boxes must have shape"),
        (lambda: atss_assign(BOXES, [GRID], candidates=0), "candidates must be between 1 and"),
        (lambda: atss_assign(BOXES, []), "one or more levels"),
        (lambda: atss_assign(BOXES, [GRID, *pyramid((1, 1, 1), sizes=[(4, 4, 4)])]), r"not \[3, 1\]"),
        (lambda: select_boxes(LOGITS[:, :2], DELTAS, GRID, **SETTINGS), r"logits must have shape \(A \* C, 3, 2, 4\)"),
        (lambda: select_boxes(LOGITS[:2], DELTAS, GRID, **SETTINGS), "each of 3 anchors, not 2"),
        (lambda: select_boxes(LOGITS, DELTAS[:12], GRID, **SETTINGS), r"deltas must have shape \(18, 3, 2, 4\)"),
        (lambda: select_boxes(LOGITS, DELTAS, GRID, **SETTINGS | {"threshold": 2}), "threshold must be between"),
        (lambda: select_boxes(LOGITS, DELTAS, GRID, **SETTINGS | {"image_size": (8, 8)}), "three numbers"),
        (lambda: AnchorGrid((2, 2, 2), (4, 0, 4), ((4, 4, 4),)), "three positive numbers"),
    ],
)
def test_a_wrong_argument_gets_a_clear_error(call, message):
    with pytest.raises(LungdetError, match=message):
        call()


@pytest.mark.parametrize("missing", ["triton", "compiler"])
def test_a_gpu_that_cannot_run_kernels_warns_once_and_uses_torch(monkeypatch, missing):
    expected = {name: op(*args, **kwargs) for name, (op, args, kwargs) in CALLS.items()}
    if missing == "triton":
        monkeypatch.setitem(sys.modules, "triton", None)
        monkeypatch.delitem(sys.modules, "lungdet.ops.kernels.overlap", raising=False)
    else:
        monkeypatch.setattr("lungdet.ops.kernels.overlap.launch", mock.Mock(side_effect=RuntimeError("no compiler")))
    choose = backend.uses_kernels
    monkeypatch.setattr(backend, "uses_kernels", lambda t: choose(SimpleNamespace(is_cuda=True, device=t.device)))
    backend.kernels_work.cache_clear()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close({name: op(*args, **kwargs) for name, (op, args, kwargs) in CALLS.items()}, expected)
    (message,) = [str(warning.message) for warning in caught if warning.category is RuntimeWarning]
    assert missing in message.partition(").")[0]


def test_the_trial_launch_passes_where_kernels_run(interpreter):
    assert interpreter(backend.kernels_work, torch.device("cpu"))


def test_the_interpreter_fills_new_tensors_with_invalid_values(interpreter):
    assert interpreter(torch.Tensor.new_empty, BOXES, 3).isnan().all()
    assert interpreter(torch.empty_like, BOXES, dtype=torch.int64).min() == torch.iinfo(torch.int64).max

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from lungdet.ops import AnchorGrid, select_boxes
from tests.ops import reference
from tests.ops.cases import NONFINITE, SIZES, every_dtype, noise

LAYOUTS = {
    "contiguous": lambda maps: maps,
    "channels last": lambda maps: maps.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2),
    "sliced": lambda maps: torch.nn.functional.pad(maps, [1, 2] * 4, value=torch.nan)[1:-2, 1:-2, 1:-2, 1:-2],
}


def check(run, logits, deltas, *, threshold, max_boxes):
    grid, image_size = AnchorGrid(logits.shape[1:], (4, 4, 2), SIZES, (2, 1.5, 0)), (20, 15, 9)
    actual = run(select_boxes, logits, deltas, grid, threshold=threshold, max_boxes=max_boxes, image_size=image_size)
    rows, nonfinite = reference.select(logits, deltas, grid, threshold, max_boxes, image_size)
    assert_close(actual.boxes, torch.tensor([row[0] for row in rows], dtype=torch.float32).reshape(-1, 6))
    assert_close(actual.scores, torch.tensor([row[1] for row in rows]), rtol=0, atol=0)
    assert_close(actual.labels, torch.tensor([row[2] for row in rows], dtype=torch.int64))
    assert_close(actual.nonfinite, torch.tensor(nonfinite))
    return actual


faults = st.tuples(st.booleans(), st.integers(0, 9999), st.sampled_from([*NONFINITE, 6e4, -6e4, 30, 0]))


@every_dtype
@settings(max_examples=10)
@given(
    shape=st.tuples(*[st.integers(1, 4)] * 3),
    classes=st.integers(1, 3),
    faults=st.lists(faults, max_size=6),
    layout=st.sampled_from(list(LAYOUTS)),
    threshold=st.sampled_from([0.5, 0.02, 0, 0.9, 1]),
    max_boxes=st.sampled_from([1000, 5, 1, 0]),
)
def test_selection_matches_the_reference_on_any_maps(run, dtype, shape, classes, faults, layout, threshold, max_boxes):
    logits, deltas = (noise(3 * classes, *shape) * 4).round() / 2, noise(18, *shape, seed=1)  # rounded to make ties
    for in_logits, index, value in faults:
        values = (logits if in_logits else deltas).view(-1)
        values[index % len(values)] = value
    logits, deltas = (LAYOUTS[layout](maps.to(dtype)) for maps in (logits, deltas))
    check(run, logits, deltas, threshold=threshold, max_boxes=max_boxes)


@every_dtype
@pytest.mark.parametrize("layout", LAYOUTS)
def test_selection_over_several_blocks_some_of_them_empty(run, dtype, layout):
    logits, deltas = noise(6, 9, 7, 5), noise(18, 9, 7, 5, seed=1)
    logits[:, 2:6] = -9
    logits[0, 0, 0, 0] = deltas[-1, -1, -1, -1] = torch.nan
    logits, deltas = (LAYOUTS[layout](maps.to(dtype)) for maps in (logits, deltas))
    assert 100 < len(check(run, logits, deltas, threshold=0.6, max_boxes=1000).scores) < 1000


@pytest.mark.parametrize("value", NONFINITE)
def test_one_nonfinite_value_excludes_every_class_of_its_anchor_and_counts_once(run, value):
    logits, deltas = torch.ones(6, 1, 1, 1), torch.zeros(18, 1, 1, 1)
    logits[1] = deltas[6] = deltas[11] = value
    selection = check(run, logits, deltas, threshold=0.5, max_boxes=9)
    assert (selection.labels.tolist(), selection.nonfinite) == ([0, 1], 2)


def test_saturated_scores_go_to_the_lower_index(run):
    logits = 30 + noise(3, 4, 4, 4)
    assert check(run, logits, noise(18, 4, 4, 4), threshold=0.5, max_boxes=7).scores.tolist() == [1] * 7


def test_large_finite_values_are_not_counted_as_overflow(run):
    logits, deltas = (torch.full((channels, 2, 2, 2), 6e4, dtype=torch.float16) for channels in (3, 18))
    assert check(run, logits, deltas, threshold=0.5, max_boxes=3).nonfinite == 0


def test_scores_next_to_the_threshold_fall_on_the_right_side(run):
    logits = torch.tensor(0.02).logit() + torch.arange(-12, 12).reshape(3, 2, 2, 2) * 2.0**-22
    assert 0 < len(check(run, logits, torch.zeros(18, 2, 2, 2), threshold=0.02, max_boxes=99).scores) < 24

"""Inputs for the ops' tests."""

import math

import pytest
import torch
from hypothesis import strategies as st

from lungdet.ops import AnchorGrid

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
NONFINITE = [math.nan, math.inf, -math.inf]
SIZES = ((6, 8, 4), (8, 6, 5), (10, 10, 6))

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


@st.composite
def any_box(draw):
    """On a coarse lattice, so that ties are common; sometimes flat, inverted, negative or not finite."""
    low = [draw(st.integers(-4, 8)) / 2 for _ in range(3)]
    box = low + [start + draw(st.sampled_from([8, 4, 6, 9.5, 2.5, 12, 5, 7, 0, -3])) for start in low]
    if draw(st.integers(0, 7)) == 7:
        box[draw(st.integers(0, 5))] = draw(st.sampled_from(NONFINITE))
    return box


def as_boxes(rows, dtype=torch.float32):
    """(N, 6), and not contiguous."""
    return torch.tensor(rows, dtype=dtype).reshape(-1, 6).repeat_interleave(2, dim=1)[:, ::2]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def random_boxes(count, *, seed=0, extent=20.0, sides=(3, 14)):
    centre, size = torch.rand(2, count, 3, generator=torch.Generator().manual_seed(seed))
    centre, size = centre * torch.tensor(extent), sides[0] + size * (sides[1] - sides[0])
    return torch.cat([centre - size / 2, centre + size / 2], dim=1)


def pyramid(*shapes, sizes=SIZES, origin=(0, 0, 0)):
    return [
        AnchorGrid(shape, (4 << n, 4 << n, 2 << n), tuple(tuple(s * 2**n for s in size) for size in sizes), origin)
        for n, shape in enumerate(shapes)
    ]

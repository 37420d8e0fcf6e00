"""What a lump must look like to be a mass, whatever the network says."""

import numpy as np
import pytest

from lungdet.geometry import ellipsoid
from lungdet.second_stage.lumps import find_lumps

SHAPE, MIDDLE = (40, 40, 40), np.full(3, 20)
BALL = ellipsoid(SHAPE, MIDDLE, np.full(3, 7))


@pytest.mark.parametrize(
    ("tissue", "lump_hu", "is_mass"),
    [
        (np.s_[:0], 40, True),
        (np.s_[:21], 40, True),
        (np.s_[..., :17], 40, True),
        (np.s_[:25], 40, False),
        (np.s_[..., :21], 40, False),
        (np.s_[:0], -100, False),
    ],
    ids=["free", "half in the wall", "on the diaphragm", "buried", "a dome", "fat"],
)
def test_a_mass_is_soft_tissue_that_ends_in_the_lung(tissue, lump_hu, is_mass):
    hu = np.full(SHAPE, -850)
    hu[tissue], hu[BALL] = 40, lump_hu
    (lump,) = find_lumps(0.99 * BALL, hu, 0.064)
    assert lump.is_mass is is_mass


def test_a_mass_reaches_as_far_as_its_tissue_while_its_core_gives_its_score():
    core, halo = (ellipsoid(SHAPE, MIDDLE, np.full(3, radius)) for radius in (3, 10))
    (lump,) = find_lumps(np.select([core, halo], [0.9, 0.2]), np.where(BALL, 40, -850), 0.064)
    assert (lump.score, *lump.box) == pytest.approx((0.9, 20, 20, 20, 14, 14, 14), abs=0.1)
    assert find_lumps(0.2 * halo, np.where(BALL, 40, -850), 0.064) == []

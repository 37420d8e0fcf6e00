import numpy as np
import pytest
from scipy import ndimage

from lungdet.geometry import ellipsoid, transform_boxes
from lungdet.records import Case, Findings, Scan, Source
from lungdet.training.augment.copying import Copier, labelled_lesions
from lungdet.training.augment.insertion import Host

TISSUE, LESION, AIR = 100, 30, -1000


def lesions_of(spacing, centre=(20, 20, 20), **fields):
    hu, affine, radii = np.full((40, 40, 40), TISSUE, np.int16), np.diag([*spacing, 1.0]), np.array([7, 4, 5])
    hu[ellipsoid(hu.shape, centre, radii)] = LESION
    boxes = transform_boxes(np.r_[centre, 2 * radii][None], affine)
    return labelled_lesions(Case(Source("a", "a"), Findings.of(boxes, [1]), **fields), Scan(hu, affine))


@pytest.mark.parametrize("spacing", [(0.1, 0.1, 0.1), (3, 3, 5)])
@pytest.mark.parametrize("seed", range(4))
def test_each_copy_fills_its_box_in_tissue_and_nothing_else_changes(spacing, seed):
    hu = np.full((64, 64, 64), TISSUE + 8, np.float32)
    hu[:24] = AIR
    host = Host(hu, np.array(spacing), np.array(spacing), np.empty((0, 3)), [np.array([45.0, 32, 32, 10, 10, 10])])
    Copier(lesions_of(spacing), (3, 3))(host, np.random.default_rng(seed))

    regions, count = ndimage.label((hu < (TISSUE + LESION) / 2 + 8) & (hu > AIR))
    assert count == len(host.boxes) >= 2
    assert host.labels == [1] * count
    assert (hu[:24] == AIR).all()
    assert (hu[40:51, 27:38, 27:38] == TISSUE + 8).all()
    for box in host.boxes:
        centre = tuple(box[:3].round().astype(int))
        found = ndimage.find_objects(regions)[regions[centre] - 1]
        assert hu[centre] == pytest.approx(LESION + 8, abs=1)
        if box[0] - box[3] / 2 > 24:  # else the air cuts it off
            assert [part.stop - part.start for part in found] == pytest.approx(box[3:], abs=1.6)


def test_nothing_is_copied_into_other_tissue():
    hu = np.full((64, 64, 64), -100, np.float32)
    host = Host(hu, np.ones(3), np.ones(3), np.empty((0, 3)), [])
    Copier(lesions_of((1, 1, 1)), (6, 6))(host, np.random.default_rng(0))
    assert not host.boxes
    assert (hu == -100).all()


def test_a_lesion_that_is_cut_off_or_has_no_size_is_not_copied():
    assert lesions_of((1, 1, 1), centre=(3, 20, 20)) == lesions_of((1, 1, 1), unsized=(0,)) == []

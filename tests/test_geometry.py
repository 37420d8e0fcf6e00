import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungdet.geometry import to_voxels, to_world
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Scan


def random_affine(rng, oblique):
    turn = Rotation.random(random_state=rng).as_matrix() if oblique else np.eye(3)[rng.permutation(3)]
    affine = np.eye(4)
    affine[:3] = np.c_[turn * rng.choice([-1, 1], 3) * rng.uniform(0.4, 3, 3), rng.uniform(-500, 500, 3)]
    return affine


@given(seed=st.integers(0, 999), oblique=st.booleans())
def test_boxes_go_where_itk_puts_them_and_come_back(seed, oblique):
    rng = np.random.default_rng(seed)
    affine, box = random_affine(rng, oblique), np.r_[rng.uniform(-500, 500, 3), rng.uniform(3, 30, 3)]
    if oblique:  # only a ball has the same box in every frame
        box[3:] = box[3]
    image, spacing = SimpleITK.Image(2, 2, 2, SimpleITK.sitkInt16), np.linalg.norm(affine[:3, :3], axis=0)
    image.SetOrigin(affine[:3, 3])
    image.SetSpacing(spacing)
    image.SetDirection((affine[:3, :3] / spacing).ravel())
    (voxels,) = to_voxels(box[None], affine)
    assert (voxels[:3] + voxels[3:]) / 2 == pytest.approx(image.TransformPhysicalPointToContinuousIndex(box[:3]))
    assert to_world(voxels[None], affine)[0] == pytest.approx(box)


@given(seed=st.integers(0, 999), oblique=st.booleans())
def test_resampling_agrees_with_scipy(seed, oblique):
    rng = np.random.default_rng(seed)
    scan = Scan(rng.uniform(-1000, 400, (9, 10, 11)).astype(np.float32), random_affine(rng, oblique))
    grid = covering_grid(scan, (1, 1, 1.25))
    expected = ndimage.affine_transform(
        scan.hu, np.linalg.inv(scan.affine) @ grid.affine, output_shape=grid.shape, order=1, cval=np.nan
    )
    inside = np.isfinite(expected)
    assert inside.any()
    assert np.abs(resample(scan, grid) - expected)[inside].max() < 0.05

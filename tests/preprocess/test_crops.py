import numpy as np
import pytest

from lungdet.anatomy.reading import checked_scan
from lungdet.geometry import to_indices, transform_points
from lungdet.preprocess.crops import depth_mm, is_crop, mirror_images, mirror_padded, mirrored
from lungdet.records import Scan
from lungdet.scans.phantoms import phantom

VALUES = np.random.default_rng(0).uniform(-1000, 0, (9, 12, 7))
AFFINE = np.array([[-2, 0, 0, 5], [0, 1, 0, -7], [0, 0, 4, 3], [0, 0, 0, 1.0]])


def test_a_small_phantom_is_whole_and_a_piece_of_it_is_a_crop_even_if_padded():
    scan, _ = phantom(0, extent_mm=(96, 72, 64))
    piece = scan.hu[12:44, 18:50, 10:40]
    kinds = [
        is_crop(checked_scan(hu, scan.affine, "a")) for hu in (scan.hu, piece, np.pad(piece, 6, constant_values=-1024))
    ]
    assert kinds == [False, True, True]


def test_mirror_padding_is_numpys_and_keeps_every_voxel_in_its_place():
    padded, affine = mirror_padded(np.pad(VALUES, [(0, 0), (0, 0), (0, 3)]), AFFINE, 40)
    assert np.array_equal(padded, np.pad(VALUES, [(20, 20), (40, 40), (10, 10)], mode="symmetric"))
    assert to_indices(transform_points(np.array([1, 2, 3]), AFFINE), affine) == pytest.approx([21, 42, 13])


def test_the_mirror_images_of_a_point_are_where_its_value_recurs():
    bounds, wanted, point = np.array([(1, 2, 0), (8, 9, 5)]), np.array([(-13, 0, -4), (20, 30, 9)]), (3, 8, 1)
    expected = np.argwhere(mirrored(VALUES, bounds, wanted) == VALUES[point]) + wanted[0]
    images = mirror_images(np.array([point]), bounds, wanted)[:, 0]
    images = images[((images >= wanted[0]) & (images < wanted[1])).all(1)]
    assert sorted([point, *map(tuple, images)]) == sorted(map(tuple, expected))


def test_depth_is_to_the_nearest_face():
    points = transform_points(np.array([(4, 6, 0), (4, 9, 3), (10, 6, 3)]), AFFINE)
    assert depth_mm(points, Scan(VALUES, AFFINE)) == pytest.approx([2, 2.5, -3])

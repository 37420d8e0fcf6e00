import io
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation

from lungdet.errors import LungdetError
from lungdet.output.report.pictures import MAX_PICTURES, MAX_SCANS, PIXELS, Location, picture, render_pictures
from lungdet.records import Scan, Source

CENTRE = np.array([30.0, -50, 100])


def location(name="a", centre=CENTRE):
    return Location(Source(name, Path(name)), detection=np.append(centre, [6, 6, 6]))


def scan_with_ball(axes, offset):
    """Air around CENTRE, with a ball of tissue at `offset` from it."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes, CENTRE - axes @ [30, 30, 30]
    points = np.moveaxis(np.indices((61, 61, 61)), 0, -1) @ axes.T + affine[:3, 3]
    return Scan(np.where(np.linalg.norm(points - CENTRE - offset, axis=-1) < 4, 100, -1000).astype(np.int16), affine)


@pytest.mark.parametrize(
    "axes",
    [
        np.eye(3),
        np.array([[0, -1, 0], [0, 0, 1.5], [-1, 0, 0]]),
        Rotation.from_euler("xz", [25, 40], degrees=True).as_matrix(),
    ],
)
@pytest.mark.parametrize(
    ("panel", "offset", "right_and_down"),
    [(1, (10, 15, 0), (10, 15)), (2, (10, 0, 15), (10, -15)), (3, (0, 10, 15), (10, -15))],
)
def test_left_is_on_the_right_and_the_head_is_up_for_any_voxel_orientation(axes, panel, offset, right_and_down):
    made = picture(scan_with_ball(axes, offset), location())
    pixels = np.hsplit(np.asarray(Image.open(io.BytesIO(made.jpeg))), 4)[panel]
    pixels_per_mm = made.panels[panel].scale_pixels / made.panels[panel].scale_mm
    place = (np.array(ndimage.center_of_mass(pixels > 150))[::-1] + 0.5 - PIXELS / 2) / pixels_per_mm
    assert place == pytest.approx(right_and_down, abs=0.5)


def test_every_outline_surrounds_its_finding_without_touching_it():
    made = picture(
        scan_with_ball(np.eye(3), (12, -9, 5)), Location(location().source, np.array([42.0, -59, 105, 8, 8, 8]))
    )
    for panel, pixels in zip(made.panels, np.hsplit(np.asarray(Image.open(io.BytesIO(made.jpeg))), 4), strict=True):
        left, top, right, bottom = panel.outlines["nodule"]
        rows, columns = np.nonzero(pixels > 150)
        gaps = np.array([columns.min() - left, rows.min() - top, right - columns.max(), bottom - rows.max()])
        assert gaps.min() > 3 and np.ptp(gaps) < 3


def test_a_location_outside_the_scan_says_so():
    scan = scan_with_ball(np.eye(3), 0)
    assert [picture(scan, location(centre=CENTRE + shift)).outside for shift in (30, 31, -31)] == [False, True, True]


@pytest.mark.parametrize("scans", [10, 100])
def test_scans_are_read_once_one_at_a_time_and_within_the_limits(scans):
    names, held = [], weakref.WeakSet()

    def read(source):
        assert not held
        names.append(source.scan_id)
        if source.scan_id == "3":
            raise LungdetError("It is cut short.")
        held.add(scan := Scan(np.zeros((2, 2, 2), np.int16), np.eye(4)))
        return scan

    pictures = render_pictures([location(str(n % scans)) for n in range(500)], read)
    assert names == [str(n) for n in range(min(scans, MAX_SCANS))]
    assert len(pictures) == MAX_PICTURES
    assert {(s.source.scan_id, made) for s, made in pictures.items() if isinstance(made, str)} == {
        ("3", "It is cut short.")
    }

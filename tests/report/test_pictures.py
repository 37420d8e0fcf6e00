import io
import weakref
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from lungdet.errors import LungdetError
from lungdet.records import Measurement, Scan, Source
from lungdet.report.locations import Location
from lungdet.report.pictures import SIDE, panels, picture
from lungdet.report.store import MAX_READ_PICTURES, MAX_READS, draw
from tests.output.outlined import ball

CENTRE = np.array([30.0, -50, 100])


def location(name="a", centre=CENTRE):
    return Location(Source(name, Path(name)), detection=np.append(centre, [6, 6, 6]))


def tissue(panel):
    """The right and down position of each bright pixel, in the units in which the page draws."""
    pixels = np.asarray(Image.open(io.BytesIO(panel.jpeg)))
    return (np.argwhere(pixels > 150)[:, ::-1] + 0.5) * SIDE / len(pixels)


def points(path):
    return np.array(path.replace("M", " ").split(), float).reshape(-1, 2)


def scan_with_ball(axes, offset, radius=4):
    """Air around CENTRE, with a ball of tissue at `offset` from it."""
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = axes, CENTRE - axes @ [30, 30, 30]
    world = np.moveaxis(np.indices((61, 61, 61)), 0, -1) @ axes.T + affine[:3, 3]
    return Scan(
        np.where(np.linalg.norm(world - CENTRE - offset, axis=-1) < radius, 100, -1000).astype(np.int16), affine
    )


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
    made = panels(picture(scan_with_ball(axes, offset), location()), location())[panel]
    place = (tissue(made).mean(axis=0) - SIDE / 2) * made.scale_mm / made.scale_length
    assert place == pytest.approx(right_and_down, abs=0.5)


def test_every_marker_surrounds_its_nodule_without_touching_it():
    nodule = Location(location().source, np.array([42.0, -59, 105, 8, 8, 8]))
    for panel in panels(picture(scan_with_ball(np.eye(3), (12, -9, 5)), nodule), nodule):
        box, bright = np.array(panel.boxes["nodule"]), tissue(panel)
        gaps = np.r_[bright.min(axis=0) - box[:2], box[2:] - bright.max(axis=0)]
        assert gaps.min() > 3 and np.ptp(gaps) < 3


@pytest.mark.parametrize(("radius", "voxel_mm"), [(4, 0.5), (50, 3)])
def test_the_outline_and_the_axes_are_on_the_finding_and_it_fits_even_where_its_box_is_too_small(radius, voxel_mm):
    centre = CENTRE + np.array([2, -3, 1])
    ends = centre + np.array([[-radius, 0, 0], [radius, 0, 0]])
    measurement = Measurement(outline=ball(centre, radius, voxel_mm), long_axis_points_mm=ends)
    finding = Location(location().source, detection=location().detection, number=1, measurement=measurement)
    _, *close_ups = panels(picture(scan_with_ball(np.eye(3) * voxel_mm, centre - CENTRE, radius), finding), finding)
    for panel in close_ups:
        contour, bright = points(panel.contours["detection"]), tissue(panel)
        assert [*contour.min(0), *contour.max(0)] == pytest.approx([*bright.min(0), *bright.max(0)], abs=4)
        assert bright.min() > 10 and bright.max() < SIDE - 10
    left, right = np.sort(tissue(close_ups[0])[:, 0])[[0, -1]]
    assert points(close_ups[0].axes).ravel() == pytest.approx([left, SIDE / 2, right, SIDE / 2], abs=4)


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

    pictures = draw([location(str(n % scans)) for n in range(500)], read)
    assert names == [str(n) for n in range(min(scans, MAX_READS))]
    assert len(pictures) == MAX_READ_PICTURES
    assert {(s.source.scan_id, made.error) for s, made in pictures.items() if made.error} == {("3", "It is cut short.")}

"""Rectangles and curves on single slices, and the other series of a labelled patient."""

import numpy as np
import pytest

from lungdet.errors import LungdetError
from tests.labels.writing import FIRST_BOX, boxes, load, messages, only_case, write, write_markups
from tests.writing import ct_slices, write_series

THREE_SLICES = [34, 45.4, -92, 2.4, 1.8, 6]  # columns 4..6, rows 8..10 and slices 3..5


@pytest.fixture
def scans(tmp_path):
    write_series(tmp_path / "scans" / "p1" / "sharp")
    return tmp_path / "scans"


def write_voc(folder, uid, width=20):
    box = "<bndbox><xmin>4</xmin><ymin>8</ymin><xmax>7</xmax><ymax>11</ymax></bndbox>"
    size = f"<size><width>{width}</width><height>16</height></size>"
    return write(
        folder / "A0001" / f"{uid}.xml", f"<annotation>{size}<object><name>G</name>{box}</object></annotation>"
    )


def test_voc_rectangles_on_neighbouring_slices_are_one_box_of_their_class(scans, tmp_path):
    for number in (4, 5, 6):
        write_voc(tmp_path / "xml", f"1.2.3.{number}")
    case = only_case(load(scans, tmp_path / "xml", classes=("A", "G")))
    assert (boxes([case]), case.nodules.labels.tolist()) == ({"1.2.3": [THREE_SLICES]}, [1])


def test_a_rectangle_on_one_slice_is_as_deep_as_it_is_wide(scans, tmp_path):
    study = load(scans, write_voc(tmp_path, "1.2.3.4"))
    assert boxes(study.training) == {"1.2.3": [[*FIRST_BOX[:2], -94, 2.4, 1.8, 2.1]]}


def test_voc_that_cannot_be_placed_is_refused(scans, tmp_path):
    assert "another size" in messages(load(scans, write_voc(tmp_path, "1.2.3.4", width=40)).problems)
    with pytest.raises(LungdetError, match=r"for the slice 1\.2\.4\.4"):
        load(scans, write_voc(tmp_path, "1.2.4.4"))


def test_sybil_boxes_are_shares_of_the_slice(tmp_path):
    write_series(tmp_path / "scans", ct_slices(series="1.2.3.4"))
    box = {"x": 4 / 20, "y": 8 / 16, "width": 3 / 20, "height": 3 / 16}
    file = write(tmp_path / "annotations.json", {"1.2.3.4": {f"1.2.3.4.{n}": [box] for n in (4, 5, 6)}})
    assert boxes(load(tmp_path / "scans", file).training) == {"1.2.3.4": [THREE_SLICES]}


def test_closed_curves_on_neighbouring_slices_are_one_box(scan, tmp_path):
    for z, half in ((-96, 1), (-94, 3), (-92, 1)):
        points = np.array([-34, -45, z]) + half * np.array([(1, 0, 0), (0, 1, 0), (-1, 0, 0), (0, -1, 0)])
        controls = [{"position": point} for point in points.tolist()]
        curve = {"type": "ClosedCurve", "coordinateSystem": "RAS", "controlPoints": controls}
        write_markups(tmp_path / "labels" / "a" / f"CC_{-z}.mrk.json", curve)
    assert boxes(load(scan, tmp_path / "labels").training) == {"a": [[34, 45, -94, 6, 6, 6]]}


def test_another_series_of_a_patient_with_a_nodule_is_not_healthy(scans, tmp_path, caplog):
    write_series(scans / "p1" / "soft", ct_slices(series="1.2.4"))
    write_series(scans / "p2", ct_slices(series="1.2.5", PatientID="other"))
    write_voc(tmp_path / "labels", "1.2.3.4")
    assert set(boxes(load(scans, tmp_path / "labels").training)) == {"1.2.3", "1.2.5"}
    assert "another series of the patient has nodules: 1.2.4" in caplog.text
    write(tmp_path / "labels" / "healthy.csv", "seriesuid,x,y,z\n1.2.4\n")
    assert boxes(load(scans, tmp_path / "labels").training)["1.2.4"] == []

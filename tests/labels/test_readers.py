"""Several readers' annotations of one nodule."""

import pytest

from tests.labels.writing import FIRST_BOX, SECOND_BOX, boxes, load, mask, only_case, roi, write, write_markups
from tests.writing import write_volume


@pytest.mark.parametrize(
    "names",
    [
        [f"a/reader{k}" for k in range(4)],
        [f"a_rad{k}" for k in range(1, 5)],
        [f"{name}/a" for name in ("anna", "ben", "chloe", "dan")],
    ],
)
@pytest.mark.parametrize(("least", "nodules"), [(None, [FIRST_BOX]), (2, [FIRST_BOX, SECOND_BOX]), (4, [])])
def test_three_of_four_readers_must_agree_and_the_rest_is_excluded(scan, names, least, nodules):
    for name, values in zip(names, [mask(1, 1), mask(1, 1), mask(1, 0), mask(0, 0)], strict=True):
        write_volume(scan.parent / "labels" / f"{name}.nii.gz", values)
    case = only_case(load(scan, scan.parent / "labels", min_readers=least))
    assert (boxes([case])["a"], len(case.excluded)) == (nodules, 2 - len(nodules))


def test_with_fewer_readers_one_is_enough_and_the_box_is_their_mean(scan):
    text = "scan,reader,x,y,z,d\na,A,0,0,0,6\na,B,4,0,0,8\na,B,50,0,0,5\n"
    assert boxes(load(scan, write(scan.parent / "rows.csv", text)).training) == {
        "a": [[2, 0, 0, 7, 7, 7], [50, 0, 0, 5, 5, 5]]
    }


def test_a_reader_who_found_nothing_in_a_scan_still_read_it(scan):
    write_volume(scan / "b.nii")
    text = "scan,reader,x,y,z,d\n" + "".join(f"a,{k},0,0,0,6\n" for k in range(4)) + "b,2,0,0,0,6\n"
    study = load(scan, write(scan.parent / "rows.csv", text))
    assert [(len(case.nodules), len(case.excluded)) for case in study.training] == [(1, 0), (0, 1)]


def test_two_nodules_of_one_reader_are_not_joined_through_another_readers_outline(scan):
    text = "scan,reader,x,y,z,d\na,A,0,0,0,6\na,A,8,0,0,6\na,B,3,0,0,14\n"
    assert boxes(load(scan, write(scan.parent / "rows.csv", text)).training) == {
        "a": [[1.5, 0, 0, 10, 10, 10], [8, 0, 0, 6, 6, 6]]
    }


def test_four_files_of_neighbouring_nodules_are_not_four_readers(scan):
    for k in range(4):
        write_markups(scan.parent / "labels" / "a" / f"R_{k}.mrk.json", roi((5 * k, 0, 0), 6))
    assert len(only_case(load(scan, scan.parent / "labels")).nodules) == 4


def test_rows_that_coincide_are_one_nodule_but_a_small_one_on_a_mass_is_its_own(scan):
    text = "scan,x,y,z,d\na,0,0,0,40\na,1,0,0,42\na,15,0,0,4\n"
    assert only_case(load(scan, write(scan.parent / "rows.csv", text))).nodules.diameters.tolist() == [41, 4]

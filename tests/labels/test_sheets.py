"""The forms that tables of labels have in public collections."""

import openpyxl
import pytest

from lungdet.errors import LungdetError
from lungdet.labels.tables.reading import read_table
from tests.labels.writing import boxes, load, messages, only_case, write
from tests.writing import MARK_MM, write_volume


def sheet(scan, text, **options):
    return load(scan, write(scan.parent / "rows.csv", text), **options)


@pytest.mark.parametrize(
    ("headings", "cells", "sides"),
    [
        ("w,h,d", "4,5,6", [4, 5, 6]),
        ("diameterX,diameterY,diameterZ", "4,5,6", [4, 5, 6]),
        ("Volume (mm³)", "523.59878", [10, 10, 10]),
        ("volume_ml", "0.11309734", [6, 6, 6]),
        ("radius", "3", [6, 6, 6]),
        ("Diameter (cm)", "1.2", [12, 12, 12]),
        ("long axis,short axis", "8,4", [6, 6, 6]),
        ("d", "7", [7, 7, 7]),
    ],
)
def test_a_size_may_be_sides_a_volume_or_axes(scan, headings, cells, sides):
    study = sheet(scan, f"scan,x,y,z,{headings}\na,1,2,3,{cells}\n")
    assert (boxes(study.training), study.warnings) == ({"a": [[1, 2, 3, *sides]]}, [])


@pytest.mark.parametrize("text", ["scan,x,y,z\na,1,2,3", "scan,x,y,z,diameter\na,1,2,3,", "scan,x,y,z,d\na,1,2,3,-1"])
def test_a_nodule_without_a_size_is_marked_for_measuring(scan, text):
    study = sheet(scan, text)
    (case,) = study.training
    assert (case.nodules.centres.tolist(), case.unsized) == ([[1, 2, 3]], (0,))
    assert "1 nodule(s) have no size" in messages(study.warnings)


@pytest.mark.parametrize(
    ("headings", "cells", "cause"),
    [
        ("Lesion size (in)", "1", "no size that can be read"),
        ("w,h", "1,2", "no size that can be read"),
        ("probability", "0.9", "detections, not labels"),
        ("class", "0", "list of candidates"),
        ("d,verdict", "5,perhaps", "accept, reject or unsure"),
        ("d,label", "5,scar", "--structures"),
    ],
)
def test_a_table_that_would_be_misread_is_refused(scan, headings, cells, cause):
    with pytest.raises(LungdetError, match=cause):
        sheet(scan, f"scan,x,y,z,{headings}\na,1,2,3,{cells}\n")


@pytest.mark.parametrize(
    ("text", "coordinates"),
    [
        ("scan,x,y,z,d\na,-34,-45.4,-94,4", "ras"),
        ("scan,x,y,z,d\na,5,9,3,4", "voxel"),
        ("scan,i,j,k,d\na,5,9,3,4", None),
        ("scan,r,a,s,d\na,-34,-45.4,-94,4", None),
        ("scan,xmin,ymin,zmin,xmax,ymax,zmax\na,32,43.4,-96,36,47.4,-92", None),
    ],
)
def test_a_position_may_be_in_another_convention(scan, text, coordinates):
    assert boxes(sheet(scan, text, coordinates=coordinates).training) == {"a": [[*MARK_MM, 4, 4, 4]]}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"coordinates": "lps"}, "--coordinates lps has no effect"),
        ({"min_readers": 2}, "at most 1 reader"),
        ({"structures": ("GTV",)}, "names nothing"),
    ],
)
def test_a_key_without_effect_is_refused(scan, options, cause):
    with pytest.raises(LungdetError, match=cause):
        sheet(scan, "scan,r,a,s,d\na,1,2,3,4", **options)


def test_lndb_names_scans_by_number_and_counts_its_readers(tmp_path):
    for number in (1, 10):
        write_volume(tmp_path / "scans" / f"LNDb-{number:04}.mhd")
    text = (
        "LNDbID,RadID,RadFindingID,FindingID,x,y,z,AgrLevel,Nodule,Volume,Text\n"
        '1,"1,2","1,1",1,1.125,2,3,2,1,523.59878,5.0\n1,3,1,2,40,2,3,1,0,0,0\n10,1,1,1,1,2,3,1,1,113.09734,5.0\n'
    )
    first, second = sheet(tmp_path / "scans", text).training
    assert boxes([first, second]) == {"LNDb-0001": [[1.125, 2, 3, 10, 10, 10]], "LNDb-0010": [[1, 2, 3, 6, 6, 6]]}
    assert first.excluded.centres.tolist() == [[40, 2, 3]]
    assert [len(case.nodules) for case in sheet(tmp_path / "scans", text, min_readers=2).training] == [1, 0]


def test_a_number_that_two_scans_have_is_ambiguous(tmp_path):
    for name in ("left_7", "right_007"):
        write_volume(tmp_path / "scans" / f"{name}.nii")
    study = sheet(tmp_path / "scans", "scan,x,y,z,d\n7,1,2,3,4")
    assert (study.training, len(study.problems)) == ([], 2)


@pytest.mark.parametrize(
    ("column", "cells", "options", "labels"),
    [
        ("label", ("0", "1"), {}, [0, 1]),
        ("label", ("5", "1"), {"structures": ("1",)}, [0]),
        ("label", ("GGO", "solid"), {"classes": ("solid", "ggo")}, [1, 0]),
        ("type", ("part solid", "solid"), {"classes": ("solid", "part-solid")}, [1, 0]),
        ("label", ("nodule", "non-nodule"), {}, [0]),
        ("AnnotationID,label", ("p,1", "q,0"), {}, [0, 0]),
        ("AnnotationID,label", ("p,1", "q,0"), {"classes": ("benign", "malignant")}, [1, 0]),
    ],
)
def test_a_class_is_a_number_or_a_name(scan, column, cells, options, labels):
    study = sheet(scan, f"scan,x,y,z,d,{column}\na,1,2,3,4,{cells[0]}\na,40,2,3,4,{cells[1]}\n", **options)
    assert only_case(study).nodules.labels.tolist() == labels


@pytest.mark.parametrize("column", ["verdict", "status", "review"])
def test_a_rejected_row_is_background_and_an_unsure_one_is_excluded(scan, column):
    case = only_case(sheet(scan, f"scan,x,y,z,d,{column}\na,0,0,0,4,accept\na,20,0,0,4,Rejected\na,40,0,0,4,unsure\n"))
    assert (case.nodules.centres.tolist(), case.excluded.centres.tolist()) == ([[0, 0, 0]], [[40, 0, 0]])


def test_a_scan_may_be_named_total(tmp_path):
    for name in ("a", "Total"):
        write_volume(tmp_path / "scans" / f"{name}.nii")
    study = sheet(tmp_path / "scans", "scan,x,y,z,d\na,1,2,3,4\nTotal,5,6,7,4\n")
    assert boxes(study.training) == {"a": [[1, 2, 3, 4, 4, 4]], "Total": [[5, 6, 7, 4, 4, 4]]}


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        own = book.create_sheet(title)
        for row in rows:
            own.append(row)
    book.save(path)
    return path


ROWS = [["Nodules"], [], [None, "Scan", "x", "y", "z", "Diameter"], [None, 7, 1.125, "2,5", 3, 4]]


def test_a_workbook_is_read_from_the_sheet_that_holds_the_table(tmp_path):
    write_volume(tmp_path / "scans" / "007.nii")
    path = workbook(tmp_path / "rows.xlsx", notes=[["scan", "remark"], [7, "seen"]], nodules=ROWS)
    assert boxes(load(tmp_path / "scans", path).training) == {"007": [[1.125, 2.5, 3, 4, 4, 4]]}


def test_a_workbook_with_two_such_tables_is_refused(tmp_path):
    with pytest.raises(LungdetError, match="several sheets: kept, dropped"):
        read_table(workbook(tmp_path / "rows.xlsx", kept=ROWS, dropped=ROWS), ["scan", "x"])


@pytest.mark.parametrize(
    ("headings", "cells", "sides"),
    [
        ("length,width,height", "4,5,6", [4, 5, 6]),
        ("x_size,y_size,z_size", "4,5,6", [4, 5, 6]),
        ("sct_long_dia,sct_perp_dia", "8,6", [7, 7, 7]),
    ],
)
def test_other_usual_headings_give_the_size(scan, tmp_path, headings, cells, sides):
    table = write(tmp_path / "t.csv", f"seriesuid,x,y,z,{headings}\na,1,2,3,{cells}\n")
    assert boxes(load(scan, table).training) == {"a": [[1, 2, 3, *sides]]}

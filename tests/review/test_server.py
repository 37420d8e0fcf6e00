import csv
import shutil
from dataclasses import replace

import numpy as np
import openpyxl
import pytest

from lungdet.errors import LungdetError
from lungdet.labels.study import load_study
from lungdet.review.desk import Desk
from lungdet.review.server import make_app
from lungdet.scans.phantoms import save_nifti
from lungdet.settings import Settings
from tests.review.conftest import BALLS, piece_of_lung
from tests.running import read_csv, run, write_csv
from tests.writing import MARK_HU, MARK_MM, write_series


def client(folder, **keys):
    return make_app(Desk(Settings.of({"review_dir": folder, **keys})), "secret").test_client()


def set_cell(to, scan, row, column, value, was=""):
    row_id = to.get(f"/secret/scans/{scan}").json["rows"][row]["id"]
    change = {"kind": "set", "row": row_id, "column": column, "value": value, "was": was}
    return to.post(f"/secret/scans/{scan}", json=change)


def states(to):
    return [scan["state"] for scan in to.get("/secret/scans/").json["scans"]]


def labels(searched, found):
    study = load_study(dataset_dir=searched / "scans", annotations=found / "reviewed.csv")
    return {case.source.scan_id: (len(case.nodules), len(case.excluded)) for case in study.training}


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/secret/scans/0", {"Host": "localhost:9999", "Origin": "http://localhost:9999"}, 200),  # through a tunnel
        ("/scans/0", {}, 403),
        ("/", {}, 403),
        ("/sécret/scans/0", {}, 403),
        ("/secret/scans/0", {"Host": "localhost.example.org"}, 403),
        ("/secret/scans/0", {"Origin": "http://localhost:1"}, 403),
        ("/secret/scans/0", {"Origin": "null"}, 403),
        ("/secret/../server.py", {}, 404),
        ("/secret/findings.csv", {}, 404),
        ("/secret/scans/5", {}, 404),
        ("/secret/scans/0/slices/2/48", {}, 404),
    ],
)
def test_only_the_page_itself_gets_in(found, path, headers, status):
    to = client(found)
    response = to.get(path, headers=headers)
    assert response.status_code == status and response.headers["Cache-Control"] == "no-store"
    assert status == 200 or b"secret" not in response.data
    if status == 403:
        assert to.post(path, json={}, headers=headers).status_code == 403


def test_a_scan_is_healthy_only_once_it_is_confirmed_and_an_unusable_one_never(searched, found):
    to = client(found)
    assert states(to) == ["waiting", "waiting", "unusable", "waiting", "waiting"]
    assert not (found / "reviewed.csv").exists()
    assert set_cell(to, 2, 0, "verdict", "accept").status_code == 409
    for row, verdict in enumerate(("accept", "reject", "unsure")):
        set_cell(to, 0, row, "verdict", verdict)
    added = to.post("/secret/scans/3", json={"kind": "add", "point": BALLS[0].tolist()}).json
    assert labels(searched, found) == {"007": (1, 1), "empty": (1, 0)}
    assert set_cell(to, 3, 0, "verdict", "accept").status_code == 409
    removed = to.post("/secret/scans/3", json=added["undo"]).json
    assert labels(searched, found) == {"007": (1, 1)}
    assert to.post("/secret/scans/3", json=removed["undo"]).json["scan"] == added["scan"]
    to.post("/secret/scans/3", json=added["undo"])
    set_cell(to, 3, 0, "verdict", "accept")
    assert labels(searched, found)["empty"] == (0, 0)
    assert states(client(found)) == ["done", "waiting", "unusable", "clear", "waiting"]


def test_two_servers_and_a_spreadsheet_lose_none_of_each_others_work(found):
    first, second = client(found), client(found)
    set_cell(first, 0, 0, "comment", '=1+1, "so"\nsays Zoë')
    set_cell(second, 0, 1, "verdict", "reject")
    with (found / "reviewed.csv").open(newline="", encoding="utf-8") as stream:
        rows = list(csv.DictReader(stream))
    assert rows[0]["comment"].startswith("'=") and float(rows[0]["coordZ"]) < 0
    write_csv(found / "reviewed.csv", [row | {"reader": "B"} for row in reversed(rows)])
    refused = set_cell(first, 0, 2, "comment", "mine")
    assert refused.status_code == 409 and "mine" in refused.text and "Zoë" in refused.text
    set_cell(first, 0, 0, "verdict", "accept")
    cells = [row["cells"] for row in client(found).get("/secret/scans/0").json["rows"]]
    assert [(row["verdict"], row["reader"]) for row in cells] == [("accept", "B"), ("reject", "B"), ("", "B")]
    assert cells[2]["comment"] == '=1+1, "so"\nsays Zoë'


def test_a_review_continues_from_a_german_spreadsheet_that_retyped_its_ids(searched, found):
    rows = read_csv(found / "findings.csv")
    rows = [row for row in rows if row["scan_id"] != "oblique"] + [rows[0] | {"scan_id": "gone", "row_key": "~0"}]
    with (found / "reviewed.csv").open("w", newline="", encoding="cp1252") as stream:
        writer = csv.writer(stream, delimiter=";")
        writer.writerows([["Lesung März"], [*map(str.title, rows[0]), "Größe"]])
        for row in rows:
            row |= {"verdict": "Yes" if row["scan_id"] == "007" else "", "scan_id": row["scan_id"].lstrip("0")}
            row |= {
                name: row[name].replace(".", ",") for name in ("coordX", "coordY", "coordZ", "diameter_mm", "score")
            }
            writer.writerow([*row.values(), "groß; 1,5"])
    original = (found / "reviewed.csv").read_bytes()
    to = client(found)
    assert states(to) == ["done", "waiting", "unusable", "waiting", "waiting"]
    for row in range(3):
        set_cell(to, 4, row, "verdict", "reject")
    saved = read_csv(found / "reviewed.csv")
    assert [row["Größe"] for row in saved] == ["groß; 1,5"] * len(rows) + [""] * 3
    assert labels(searched, found) == {"007": (3, 0), "oblique": (0, 0)}
    assert to.get("/secret/scans/").json["strays"] == 1 and (found / "reviewed.1.csv").read_bytes() == original


def test_a_review_continues_from_a_file_with_capitals_in_its_name_and_units_in_its_cells(found):
    rows = [row | {"verdict": "accept", "diameter_mm": "7,5 mm"} for row in read_csv(found / "findings.csv")]
    write_csv(found / "Reviewed.CSV", rows[:3])
    scan = client(found).get("/secret/scans/0").json
    assert scan["state"] == "done" and scan["rows"][0]["cells"]["diameter_mm"] == "7.5"


def test_a_review_continues_from_a_workbook_but_never_replaces_one_that_exists(found, tmp_path):
    book, rows = openpyxl.Workbook(), read_csv(found / "findings.csv")
    for row in [list(rows[0]), *((row | {"verdict": "reject" if row["finding"] else ""}).values() for row in rows)]:
        book.active.append(list(row))
    book.save(tmp_path / "mine.xlsx")
    to = client(found, annotations=tmp_path / "mine.xlsx")
    set_cell(to, 0, 0, "verdict", "accept", was="reject")
    assert states(client(found)) == ["done", "clear", "unusable", "waiting", "clear"]
    with pytest.raises(LungdetError, match="holds a review already"):
        client(found, annotations=tmp_path / "mine.xlsx")


def test_a_file_that_cannot_be_read_is_not_written(found):
    to = client(found)
    row_id = set_cell(to, 0, 0, "verdict", "accept").json["undo"]["row"]
    typo = (found / "reviewed.csv").read_text().replace("accept", "acept")
    (found / "reviewed.csv").write_text(typo)
    change = {"kind": "set", "row": row_id, "column": "comment", "value": "x", "was": ""}
    response = to.post("/secret/scans/0", json=change)
    assert response.status_code == 503 and "line 2" in response.text and (found / "reviewed.csv").read_text() == typo


def test_moved_scans_are_found_through_input_and_another_file_of_the_same_name_is_not_shown(searched, tmp_path):
    scans = shutil.copytree(searched / "scans", tmp_path / "Smith", ignore=shutil.ignore_patterns("[7be]*"))
    write_series(scans / "Jones")
    keys = {"pseudonyms": tmp_path / "key.json"}
    run("detect", input=str(scans), output_dir=str(tmp_path / "named"))
    run("detect", keys, input=str(scans), output_dir=str(tmp_path / "blind"))
    with pytest.raises(LungdetError, match="Give the key"):
        client(tmp_path / "blind")
    with pytest.raises(LungdetError, match="holds real names"):
        client(tmp_path / "named", **keys)
    with pytest.raises(LungdetError, match="other than this run's pseudonyms"):
        client(tmp_path / "blind", annotations=tmp_path / "named/findings.csv", **keys)

    moved = scans.rename(tmp_path / "elsewhere")
    (moved / "Jones").rename(moved / "renamed")
    shutil.copy(moved / "007.nii.gz", moved / "oblique.nii.gz")
    for folder, own in (("named", {}), ("blind", keys)):
        lost, to = (
            client(tmp_path / folder, **own).get("/secret/scans/0/grid"),
            client(tmp_path / folder, input=moved, **own),
        )
        answers = [lost, *(to.get(f"/secret/scans/{scan}/grid") for scan in range(3)), to.get("/secret/scans/")]
        assert [answer.status_code for answer in answers] == [503, 200, 200, 503, 200]
        assert "--input" in lost.text and "not the one that was searched" in answers[3].text
        assert ("Smith" in "".join(answer.text for answer in answers)) == (folder == "named")

    grid = answers[2].json
    column, row, depth = np.rint((np.array(MARK_MM) - grid["origin"]) / grid["spacing"]).astype(int)
    hu = np.frombuffer(to.get(f"/secret/scans/1/slices/2/{depth}").data, "<i2").reshape(grid["shape"][1::-1])
    assert hu[row, column] == MARK_HU and grid["slice_numbers"][depth] == 9

    for file in sorted((moved / "renamed").iterdir())[:4]:
        file.unlink()
    assert "a part of it is missing" in client(tmp_path / "named", input=moved).get("/secret/scans/1/grid").text


def test_a_new_run_keeps_the_verdicts_of_a_scan_that_was_saved_anew_and_reopens_one_that_was_replaced(tmp_path):
    steps, found = np.diag([0.8, 0.8, 1.5]), tmp_path / "found"

    def search(balls_of_a, b, shift_hu=0):
        for name, scan in (("a", piece_of_lung(steps, balls_of_a)), ("b", b)):
            save_nifti(replace(scan, hu=scan.hu + shift_hu), tmp_path / "scans" / f"{name}.nii")
        run("detect", input=str(tmp_path / "scans"), output_dir=str(found), threshold=0.5)
        return client(found)

    to = search(BALLS[:1], piece_of_lung(steps, ()))
    for scan in (0, 1):
        set_cell(to, scan, 0, "verdict", "accept")
    assert states(to) == ["done", "clear"]
    before = (found / "reviewed.csv").read_bytes()

    to = search(BALLS, piece_of_lung(np.diag([0.7, 0.7, 1.0]), ()), shift_hu=1)
    assert states(to) == ["begun", "waiting"]
    assert len({row["cells"]["finding"] for row in to.get("/secret/scans/0").json["rows"]}) == 3
    assert [row["verdict"] for row in read_csv(found / "reviewed.csv")] == ["accept", ""]
    assert (found / "reviewed.1.csv").read_bytes() == before


def test_a_click_in_the_mediastinum_is_not_moved_to_whatever_can_be_outlined(real_dicom, tmp_path):
    run("detect", input=str(real_dicom), output_dir=str(tmp_path), second_stage=False, measurement=False)
    click = [5.6, 30.8, -115]
    added = client(tmp_path).post("/secret/scans/0", json={"kind": "add", "point": click}).json["scan"]["rows"][-1]
    assert added["added"] and added["point"] == pytest.approx(click, abs=0.1)

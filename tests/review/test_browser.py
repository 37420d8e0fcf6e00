"""The page as a reader uses it. Places on the screen are worked out here, from the conventions of radiology."""

import io
import re

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scipy import ndimage

import lungdet
from benchmarks.browsing import served, wait_for_picture
from lungdet.review import reviewed
from lungdet.scans.phantoms import save_nifti
from tests.followup.chests import position, visit_of
from tests.review.conftest import BALLS, MIDDLE
from tests.running import read_csv, read_json, run, write_csv

# For each view, the patient's directions in LPS that point to the right of the screen and down it.
VIEWS = {"large": ((1, 0, 0), (0, 1, 0)), "second": ((1, 0, 0), (0, 0, -1)), "third": ((0, 1, 0), (0, 0, -1))}


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    expect(page.locator("#saved")).to_have_text("Saved in reviewed.csv", timeout=60_000)


def cells(folder, scan_id, name="verdict"):
    return [row.get(name, "") for row in read_csv(folder / "reviewed.csv") if row["scan_id"] == scan_id]


def bright_spots(page, canvas):
    """The centre on the screen and the width and height of each ball that a view shows."""
    box = page.locator(f"#{canvas}").bounding_box()
    grey = np.array(Image.open(io.BytesIO(page.screenshot(clip=box))).convert("L"))
    spots, _ = ndimage.label(ndimage.binary_opening(grey > 150, iterations=3))
    return [
        (
            np.array([box["x"] + (x.start + x.stop) / 2, box["y"] + (y.start + y.stop) / 2]),
            (x.stop - x.start, y.stop - y.start),
        )
        for y, x in ndimage.find_objects(spots)
    ]


def pointer(page, place):
    """The LPS position and the HU that the page shows with the mouse at `place`."""
    page.mouse.move(*place)
    *point, hu = re.search(r"LPS (\S+), (\S+), (\S+) +· +(\S+) HU", page.inner_text("#pointer")).groups()
    return np.array(point, float), hu


@pytest.mark.parametrize(("index", "scan_id"), [(1, "7"), (4, "oblique")])
def test_a_click_on_a_ball_gives_its_place_in_every_view_of_a_flipped_and_an_oblique_scan(
    found, serve, tab, index, scan_id
):
    rows = read_csv(found / "findings.csv")
    beside = dict(zip(("coordX", "coordY", "coordZ"), BALLS[0] + (2.1, -2.2, 1.4), strict=True))
    own = next(row for row in rows if row["scan_id"] == scan_id) | beside  # a finding that is 3.3 mm off the ball
    write_csv(found / "findings.csv", [own])
    page = tab(f"{serve(found)}#{index}")
    wait_for_picture(page)
    page.keyboard.press("o")
    for canvas, directions in VIEWS.items():
        page.click("#findings .item")
        page.wait_for_timeout(300)
        box = page.locator(f"#{canvas}").bounding_box()
        middle = np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])
        expected = np.array(directions) @ (BALLS[0] - MIDDLE)
        spots = bright_spots(page, canvas)
        place, (width, height) = max(spots, key=lambda spot: (spot[0] - middle) @ expected)
        assert (np.sign(place - middle) == np.sign(expected)).all() and width == pytest.approx(height, rel=0.2)
        point, hu = pointer(page, place)
        assert np.abs(np.array(directions) @ (point - BALLS[0])).max() < 0.7 and -100 < int(hu) < 100

        page.keyboard.press("n")
        page.mouse.click(*place)
        expect(page.locator("#findings .item")).to_have_count(2, timeout=60_000)
        added = read_csv(found / "reviewed.csv")[-1]
        assert np.linalg.norm(position(added) - BALLS[0]) < 0.7
        assert float(added["diameter_mm"]) == pytest.approx(9, abs=1)
        press(page, "z")
        expect(page.locator("#findings .item")).to_have_count(1)


@pytest.mark.long
def test_from_detect_through_a_review_with_a_reload_and_a_kill_to_train(searched, found, tab, tmp_path):
    with served(found, cwd=tmp_path) as (process, url):
        page = tab(url)
        wait_for_picture(page)
        expect(page.locator("#scans .item").first).to_have_text(re.compile("broken.*failed.*no result"))
        press(page, "a", "u", "z")
        expect(page.locator("#findings .unsure")).to_have_count(0)
        assert cells(found, "007") == ["accept", "", ""]
        press(page, "2", "t", *"<b>x</b>", "Enter", "a", "r")
        page.reload()
        expect(page.locator("#findings .accept")).to_have_count(2)
        wait_for_picture(page)
        page.keyboard.press("ArrowRight")
        expect(page.locator("#comment")).to_have_value("<b>x</b>")

        for name, keys in (("7", "aaa"), ("empty", "c"), ("oblique", "aa")):
            page.keyboard.press("Enter")
            expect(page.locator("#name")).to_have_text(name)
            wait_for_picture(page)
            press(page, *keys)
        process.kill()
        process.wait()
        page.keyboard.press("a")
        expect(page.locator("#failure")).to_contain_text("NOT saved")
    with served(found) as (_, url):
        page = tab(url)
        expect(page.locator("#name")).to_have_text("oblique")
        wait_for_picture(page)
        press(page, "a")
        expect(page.locator("#total")).to_have_text("4 of 5 finished 1 without a result")
        page.click("#scans .unusable")
        expect(page.locator("#unusable")).to_contain_text("not ruled out")
        expect(page.locator("#clear")).to_be_hidden()
    assert cells(found, "007") == ["accept", "accept", "reject"] and cells(found, "empty") == ["accept"]

    keys = {"dataset_dir": str(searched / "scans"), "annotations": str(found / "reviewed.csv")}
    run("measure", keys, output_dir=str(tmp_path / "measured"))
    measured = read_csv(tmp_path / "measured" / "findings.csv")
    assert len(measured) == 9
    assert [measured[1][name] for name in ("type", "measured_type", "comment")] == ["part-solid", "solid", "<b>x</b>"]
    run("train", keys, bundle_root=str(tmp_path), epochs=1, steps_per_epoch=2, batch_size=2, patch_size=[24, 24, 24])
    split = read_json(tmp_path / "models" / "split.json")
    entries = [entry for section in split.values() if isinstance(section, list) for entry in section]
    assert sorted(len(entry["box"]) for entry in entries) == [0, 2, 3, 3]


def test_a_failed_save_is_shown_and_tried_again_and_a_second_tab_overwrites_nothing(found, serve, tab, monkeypatch):
    url = serve(found)
    first, second = tab(url), tab(url)
    for page in (first, second):
        wait_for_picture(page)

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(reviewed, "write_bytes", full_disk)
        first.keyboard.press("a")
        expect(first.locator("#failure")).to_contain_text("No space left")
        first.keyboard.press("r")  # it is not taken
    press(first)
    assert cells(found, "007") == ["accept", "", ""]

    second.keyboard.press("r")
    expect(second.locator("#refusal")).to_contain_text("changed elsewhere to 'accept'")
    press(second, "u")
    assert cells(found, "007") == ["accept", "unsure", ""]


def test_the_wheel_the_windows_the_mip_and_blinding(found, serve, tab):
    page = tab(serve(found))
    wait_for_picture(page)
    large, score = page.locator("#large"), re.compile(r"0\.\d\d|1\.00")
    expect(page.locator("#findings")).to_contain_text(score)
    for key in "bo":
        page.keyboard.press(key)
    expect(page.locator("#findings")).not_to_contain_text(score)

    page.click("#findings .item")  # blinded, the first is the highest
    expect(large).to_have_attribute("data-slice", re.compile("3[12]"))
    start, ((place, (width, _)),) = int(large.get_attribute("data-slice")), bright_spots(page, "large")
    page.mouse.move(*place)
    for _ in range(5):
        page.mouse.wheel(0, 100)
    expect(large).to_have_attribute("data-slice", str(start - 5))
    assert int(pointer(page, place)[1]) < -700 and f"Slice {start - 5}" in page.inner_text("#pointer")
    page.keyboard.press("m")
    expect(page.locator("#pointer")).to_contain_text(re.compile(r"· +-?\d\d? HU"))
    for key in "m+":
        page.keyboard.press(key)
    page.click("#findings .item")
    expect(large).to_have_attribute("data-slice", str(start))
    assert bright_spots(page, "large")[0][1][0] == pytest.approx(1.5 * width, rel=0.1)
    page.keyboard.press("w")
    page.wait_for_timeout(200)
    assert not bright_spots(page, "large")  # 30 HU is mid-grey in the soft-tissue window


def test_the_earlier_visit_scrolls_with_the_later_at_the_registered_place(tmp_path, serve, tab):
    (earlier, before), (later, after) = (visit_of(number, (0, 0, 8 + 2 * number), slice_mm=2.0) for number in (0, 1))
    for day, scan in ((0, earlier), (200, later)):
        save_nifti(scan, tmp_path / "scans" / f"day{day}.nii")
    table = write_csv(
        tmp_path / "table.csv", [{"scan_id": f"day{day}", "patient": "A", "day": day} for day in (0, 200)]
    )
    lungdet.follow_up(tmp_path / "scans", tmp_path / "out", visits=table, threshold=0.8)
    renumbered = [row | {"finding": 1 + int(row["finding"]) % 3} for row in read_csv(tmp_path / "out/findings.csv")]
    write_csv(tmp_path / "out/reviewed.csv", renumbered)  # as an earlier run may have left it
    page = tab(f"{serve(tmp_path / 'out')}#1")
    wait_for_picture(page, ["large", "earlier"])
    expect(page.locator("#findings")).to_contain_text("growing")

    def under_the_middle(canvas):
        box = page.locator(f"#{canvas}").bounding_box()
        return pointer(page, (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2))[0]

    page.keyboard.press("+")
    page.click("#findings .item:has-text('growing')")  # which centres it
    page.wait_for_timeout(500)
    assert np.linalg.norm(under_the_middle("large") - after[2]) < 2
    assert np.linalg.norm(under_the_middle("earlier") - before[2]) < 2.5
    start = int(page.get_attribute("#earlier", "data-slice"))
    for _ in range(6):
        page.mouse.wheel(0, -100)
    expect(page.locator("#earlier")).to_have_attribute(
        "data-slice", re.compile(f"^({start + 5}|{start + 6}|{start + 7})$")
    )

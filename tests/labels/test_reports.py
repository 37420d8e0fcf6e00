"""Other programs' structured reports: each finding is understood, or named as not understood."""

import numpy as np
import pytest

from lungdet.errors import LungdetError
from tests.labels.dicom_writing import (
    CENTRE,
    coded,
    group,
    node,
    number,
    report,
    ring,
    rings,
    save,
    saved,
    series,
    shape,
)
from tests.labels.writing import load, messages, only_case
from tests.writing import item

SLICES = series()
SLANT, ACROSS = np.array([1, 1, 0]) / np.sqrt(2), np.array([1, -1, 0]) / np.sqrt(2)
LONG, SHORT = [CENTRE - 6 * SLANT, CENTRE + 6 * SLANT], [CENTRE - 4 * ACROSS, CENTRE + 4 * ACROSS]


@pytest.fixture
def read(tmp_path):
    saved(tmp_path / "scans")
    return lambda *content: load(tmp_path / "scans", save(tmp_path / "sr.dcm", report(SLICES, *content)))


def drawn(kind, points):
    return shape(SLICES, kind, points)


def cad(outcome, *findings):
    return coded("111017", outcome, "-", *findings)


def opacity(*content):
    return coded("111059", "112033", "Abnormal opacity", *content)


SIZES = {
    "slanted axes": (
        [number("G-A185", 12, "mm", drawn("POLYLINE", LONG)), number("G-A186", 0.8, "cm", drawn("POLYLINE", SHORT))],
        10,
    ),
    "slanted lines alone": ([drawn("POLYLINE", LONG), drawn("POLYLINE", SHORT)], 10),
    "a slanted ellipse": ([drawn("ELLIPSE", LONG + SHORT)], 2 * np.sqrt((36 + 16) / 2)),
    "an axis as two points": ([number("G-A185", 12, "mm", drawn("MULTIPOINT", LONG))], 12),
    "a circle under each measurement": ([number("1", 1, "1", drawn("CIRCLE", [CENTRE, LONG[0]]))] * 4, 12),
    "a circle": ([drawn("CIRCLE", [CENTRE, LONG[0]])], 12),
    "a point with a diameter": ([drawn("POINT", [CENTRE]), number("81827009", 7, "mm")], 7),
}


@pytest.mark.parametrize(("content", "size"), SIZES.values(), ids=SIZES)
def test_a_finding_has_its_size_however_it_was_drawn(read, content, size):
    np.testing.assert_allclose(only_case(read(group(*content))).nodules.boxes, [[*CENTRE, *[size] * 3]], atol=0.02)


def test_outlines_on_several_slices_are_one_nodule_of_their_depth(read):
    case = only_case(read(group(*(drawn("POLYLINE", points) for points in rings(SLICES, CENTRE, 9)))))
    np.testing.assert_allclose(case.nodules.boxes, [[*CENTRE, 9, 9, 7 * 1.25]], atol=0.01)


@pytest.mark.parametrize(("kind", "name"), [("POINT", "Nodule"), ("POLYLINE", "Tools:ArrowAnnotate")])
def test_an_arrow_is_a_point_at_its_tip(read, kind, name):
    case = only_case(read(group(drawn(kind, [CENTRE, CENTRE + 15 * SLANT]), name=name)))
    assert (case.nodules.centres.round(3).tolist(), case.unsized) == ([CENTRE.tolist()], (0,))


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (group(drawn("POLYLINE", [*LONG, SHORT[0]])), "an angle"),
        (group(number("81827009", 7, "mm")), "no coordinates"),
        (node("1", drawn("POINT", [CENTRE])), "templates that are read"),
    ],
)
def test_what_is_not_understood_sets_the_scan_aside(read, other, words):
    study = read(group(drawn("POLYLINE", LONG)), other)
    assert study.training == [] and words in messages(study.problems)


def test_an_organ_that_was_measured_is_no_nodule(read):
    aorta = group(drawn("POLYLINE", np.add(LONG, [9, -9, 5])), coded("363698007", "15825003", "Aorta"), name="Length")
    assert only_case(read(group(drawn("POLYLINE", LONG)), aorta)).nodules.centres.round(3).tolist() == [CENTRE.tolist()]


def test_a_chest_cad_report_gives_its_findings(read):
    centre, edge = drawn("POINT", [CENTRE]), drawn("POLYLINE", ring(CENTRE, 4))
    library = node("111028", edge.ContentSequence[0])
    edge.ContentSequence = [item(ReferencedContentItemIdentifier=[1, 1, 1])]
    hidden = opacity(coded("111056", "111152"), drawn("POINT", [np.add(CENTRE, [9, 9, 5])]))
    case = only_case(read(library, cad("111242", opacity(centre, edge), hidden)))
    np.testing.assert_allclose(case.nodules.boxes, [[*CENTRE, 8, 8, 8]], atol=0.01)
    assert len(case.excluded) == 1


def test_a_cad_report_that_failed_or_found_nothing_is_no_healthy_scan(read):
    assert "without a usable result" in messages(read(cad("111245")).problems)
    with pytest.raises(LungdetError, match="no one has verified"):
        read(cad("111241"))


def test_a_report_is_not_laid_on_the_prior_study_that_it_cites(tmp_path):
    prior = saved(tmp_path / "scans", series(name="1.4.3", StudyInstanceUID="1.4.9", FrameOfReferenceUID="1.4.8"))
    point = node("111030", ValueType="SCOORD3D", GraphicType="POINT", GraphicData=CENTRE.tolist())
    point.ReferencedFrameOfReferenceUID = "1.2.8"
    dataset = report(SLICES, group(point))
    dataset.PertinentOtherEvidenceSequence = report(prior).CurrentRequestedProcedureEvidenceSequence
    with pytest.raises(LungdetError, match="names a scan"):
        load(tmp_path / "scans", save(tmp_path / "sr.dcm", dataset))

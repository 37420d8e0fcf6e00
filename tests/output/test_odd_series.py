"""Whatever series can be read can be exported, passes other toolkits' checks, and is read back onto itself."""

import shutil
import subprocess

import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from lungdet.output.viewers.exports import write_exports
from lungdet.records import Findings, Result
from lungdet.scans.discovery import find_scans
from tests.labels.dicom_writing import CENTRE, series
from tests.labels.writing import load
from tests.output.outlined import measured
from tests.writing import enhanced_ct, item

NAME = "Prüf^Körper"


def changed(change, **options):
    slices = series(**options)
    for number, image in enumerate(slices):
        change(image, number)
    return slices


def without(*keywords):
    return lambda: changed(lambda image, _: [image.pop(keyword) for keyword in keywords])


def round_cosines(image, number):
    image.ImageOrientationPatient = [round(float(value), 3 + number % 3) for value in image.ImageOrientationPatient]


def add_short_number(image, _):
    image[0x00191010] = RawDataElement(Tag(0x00191010), "UL", 2, b"ab", 0, False, True)
    image.set_original_encoding(False, True, ["latin_1"])


def two_acquisitions():
    second = series(hu=-790, name="1.2.4", SeriesInstanceUID="1.2.3", AcquisitionNumber=2)
    return series(AcquisitionNumber=1) + second


def two_energies():
    """One file, whose frames are of 80 and 140 kV in turn."""
    dataset = enhanced_ct(np.full((48, 60, 16), -800, np.int16), np.repeat(np.arange(16), 2))
    for index, frame in enumerate(dataset.PerFrameFunctionalGroupsSequence):
        frame.CTXRayDetailsSequence = [item(KVP=(80, 140)[index % 2])]
        position = frame.PlanePositionSequence[0].ImagePositionPatient
        frame.PlanePositionSequence = [item(ImagePositionPatient=[-20, 10, position[2]])]
        frame.PixelValueTransformationSequence[0].RescaleIntercept += index % 2
    return [dataset]


SERIES = {
    "plain": series,
    "uneven and tilted": lambda: series(np.r_[0:14, 14:30:2], tilt=0.2),
    "rounded cosines": lambda: changed(round_cosines, tilt=0.12),
    "no SOP class": without("SOPClassUID"),
    "no instance UIDs": without("SOPInstanceUID"),
    "no UIDs at all": without("SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID", "FrameOfReferenceUID"),
    "one instance UID": lambda: series(SOPInstanceUID="1.2.3.1"),
    "malformed UIDs": lambda: changed(lambda image, n: image.update({"SOPInstanceUID": f"1.02.x{n}"})),
    "a damaged private tag": lambda: changed(add_short_number),
    "long Cyrillic text": lambda: series(SpecificCharacterSet="ISO_IR 144", StudyDescription="Я" * 60),
    "lossy": lambda: series(LossyImageCompression="01", LossyImageCompressionRatio=8),
    "two acquisitions": two_acquisitions,
    "two energies": two_energies,
}


def exported(tmp_path, slices, boxes=([*CENTRE, 8, 8, 8],), classes=("nodule",)):
    """The last scan among the slices, and its SEG and SR."""
    (tmp_path / "scans").mkdir()
    for number, image in enumerate(slices):
        image.preamble, image.file_meta.MediaStorageSOPClassUID = bytes(128), uid.CTImageStorage
        image.save_as(tmp_path / "scans" / f"{number}.dcm")
    source = find_scans(tmp_path / "scans")[-1]
    write_exports(tmp_path, [measured(Result(source, Findings.of(boxes)))], ["seg", "sr"], classes, None)
    return source, *(next((tmp_path / kind).iterdir()) for kind in ("seg", "sr"))


def errors(program, path):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    run = subprocess.run([program, path], capture_output=True, text=True, errors="replace")
    assert program == "dciodvfy" or run.returncode == 0, run.stderr
    return {line for line in run.stderr.splitlines() if line.startswith(("E:", "Error"))}


@pytest.fixture(params=SERIES)
def slices(request):
    with pydicom.config.disable_value_validation():
        yield SERIES[request.param]()


def test_each_export_is_read_back_onto_its_own_scan(tmp_path, slices):
    source, *files = exported(tmp_path, slices)
    for file in files:
        study = load(tmp_path / "scans", file.parent)
        assert ([case.source for case in study.training], study.problems) == ([source], [])
        np.testing.assert_allclose(study.training[0].nodules.boxes[:, :3], [CENTRE], atol=1.01)


def test_other_toolkits_find_no_error_that_the_series_does_not_have(tmp_path, slices):
    source, segmentation, report = exported(tmp_path, slices)
    # A malformed UID is quoted, with its element, wherever it is referred to.
    is_malformed = any("invalid for this VR" in line for line in errors("dciodvfy", source.files[0]))
    found = errors("dciodvfy", segmentation) | errors("dciodvfy", report) | errors("dsrdump", report)
    assert [line for line in found if not (is_malformed and "invalid" in line)] == []


def test_other_toolkits_find_no_error_without_findings(tmp_path):
    _, segmentation, report = exported(tmp_path, series(), boxes=())
    assert errors("dciodvfy", segmentation) | errors("dciodvfy", report) | errors("dsrdump", report) == set()


def test_a_seg_admits_that_one_of_its_slices_was_compressed_with_loss(tmp_path):
    slices = series()
    slices[7].update({"LossyImageCompression": "01", "LossyImageCompressionRatio": 8})
    written = pydicom.dcmread(exported(tmp_path, slices)[1])
    assert (written.LossyImageCompression, written.LossyImageCompressionRatio) == ("01", 8)


@pytest.mark.parametrize(
    ("stated", "codec", "name"),
    [
        ("", "utf-8", NAME),
        ("", "latin-1", NAME),
        ("ISO_IR 100", "utf-8", NAME),
        ("ISO_IR 192", "latin-1", NAME),
        ("ISO_IR 144", "iso8859_5", "Проба^Я"),
    ],
)
def test_a_name_keeps_its_letters(tmp_path, stated, codec, name):
    _, *files = exported(tmp_path, series(SpecificCharacterSet=stated, PatientName=name.encode(codec)))
    assert [pydicom.dcmread(file).PatientName for file in files] == [name] * 2


def test_another_class_is_not_coded_as_a_nodule_of_the_lung(tmp_path):
    for file in exported(tmp_path, series(), classes=("liver metastasis",))[1:]:
        codes = {element.value for element in pydicom.dcmread(file).iterall() if element.keyword == "CodeValue"}
        assert "52988006" in codes and codes.isdisjoint({"27925004", "39607008"})

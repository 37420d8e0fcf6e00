"""What a scan's header says about its patient, its date and its reconstruction."""

import re
from contextlib import suppress
from datetime import date
from typing import NamedTuple

import numpy as np

from lungdet.errors import LungdetError
from lungdet.identities import is_placeholder
from lungdet.records import ScanInfo, Source
from lungdet.scans.acquisitions import Acquisition
from lungdet.scans.dicom import read_header, seconds_of_day
from lungdet.scans.dicom_files import read_dataset, text
from lungdet.scans.formats import format_suffix, open_volume

_NO_DATES = ("19000101", "00010101")  # what anonymisers put in place of one


class Tags(NamedTuple):
    """All but `technique` identify a patient. Only the key `identify` shows any: the id and the study's date."""

    technique: ScanInfo = ScanInfo()
    patient_id: str = ""
    study_date: date | None = None
    study_seconds: float | None = None  # its time of day
    sex: str | None = None
    birth_date: date | None = None


def read_tags(source: Source) -> Tags:
    """Empty for a scan that cannot be opened: reading it will say why."""
    with suppress(LungdetError, OSError):
        if source.files:
            return _dicom_tags(source)
        if format_suffix(source.path.name):
            grid = open_volume(source.path).grid
            axial = np.abs(grid.affine[2, :3] / grid.spacing).argmax()
            return Tags(ScanInfo(slice_mm=round(float(grid.spacing[axial]), 3)))
    return Tags()


def _dicom_tags(source: Source) -> Tags:
    if isinstance(source, Acquisition) and source.frames:
        path, index = source.frames[0]
    else:
        path, index = source.files[0], 0
    if not (frames := read_header(path).frames):
        return Tags()
    dataset, frame = read_dataset(path), frames[index]
    number, patient_id = text(dataset, "SeriesNumber"), text(dataset, "PatientID")
    technique = ScanInfo(
        series_number=int(number) if number.isdecimal() else None,
        slice_mm=round(frame.thickness, 3) or None,
        kernel=frame.acquisition[0] or None,
    )
    sex = text(dataset, "PatientSex").upper()
    return Tags(
        technique,
        "" if is_placeholder(patient_id) else patient_id,
        _date(text(dataset, "StudyDate")),
        seconds_of_day(text(dataset, "StudyTime")),
        sex if sex in ("F", "M") else None,
        _date(text(dataset, "PatientBirthDate")),
    )


def _date(value: str) -> date | None:
    """Older scanners write it with dots."""
    digits = re.sub(r"[.-]", "", value)
    with suppress(ValueError):
        if digits.isdecimal() and digits not in _NO_DATES:
            return date.fromisoformat(digits)
    return None

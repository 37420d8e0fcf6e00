"""Findings as a DICOM structured report. Unlike every other output, it identifies the patient."""

import warnings
from collections.abc import Sequence
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.records import Result, Source
from lungdet.scans.dicom import Frame, read_header
from lungdet.scans.series import read_frames


def write_structured_report(path: Path, result: Result, classes: Sequence[str]) -> None:
    from pydicom import config

    from lungdet.output.viewers.measurement_report import measurement_report

    frames = _frames(result.source) if result.source.files else []
    if not frames:
        raise LungdetError(f"{result.source.path} is not a readable DICOM series, which a structured report needs.")
    try:
        # pydicom and highdicom quote invalid tag values in their warnings, and such a value may be a patient's name.
        with warnings.catch_warnings(action="ignore"), config.disable_value_validation(), atomic(path) as stream:
            measurement_report(result, classes, frames).save_as(stream, enforce_file_format=True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LungdetError(
            f"{result.source.path} cannot get a structured report: its study, series or instance UIDs are missing, "
            f"or a header is damaged ({type(error).__name__}). Export the series again, or use --export slicer."
        ) from None


def _frames(source: Source) -> list[Frame]:
    try:
        return read_frames(source)
    except LungdetError:  # a failed scan still gets a report that says so, which refers to its readable images
        return [frame for file in source.files for frame in read_header(file).frames]

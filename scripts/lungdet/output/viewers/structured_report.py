"""Findings as a DICOM structured report. Unlike every other output, it identifies the patient."""

import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.records import Result
from lungdet.scans.dicom import read_header


def require_highdicom() -> None:
    """Call this before a long run that is to end in reports."""
    if find_spec("highdicom") is None:
        raise LungdetError("Structured reports need highdicom, which is optional. Run: pip install highdicom")


def write_structured_report(path: Path, result: Result, classes: Sequence[str]) -> None:
    require_highdicom()
    from pydicom import config

    from lungdet.output.viewers.measurement_report import measurement_report

    frames = [frame for file in result.source.files for frame in read_header(file).frames]
    if not frames:
        raise LungdetError(f"{result.source.path} is not a readable DICOM series, which a structured report needs.")
    try:
        # The libraries quote a tag that breaks the standard in their warnings, and here that may be a name.
        with warnings.catch_warnings(action="ignore"), config.disable_value_validation(), atomic(path) as stream:
            measurement_report(result, classes, frames).save_as(stream, enforce_file_format=True)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LungdetError(
            f"No structured report can refer to {result.source.path}: its study, series or instance UIDs are missing, "
            f"or a header is damaged ({type(error).__name__}). Export the series again, or use --export slicer."
        ) from None

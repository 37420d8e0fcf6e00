"""Findings as a DICOM structured report, which identifies the patient."""

from collections.abc import Sequence
from pathlib import Path

from lungdet.output.viewers.dicom_writing import source_frames, writing
from lungdet.records import Result


def write_structured_report(path: Path, result: Result, classes: Sequence[str], annotated: bool = False) -> None:
    from lungdet.output.viewers.measurement_report import measurement_report  # highdicom is slow to import

    frames = source_frames(result.source, "a structured report", "slicer")
    with writing(path, result.source, "a structured report", "slicer") as stream:
        measurement_report(result, classes, frames, annotated).save_as(stream, enforce_file_format=True)

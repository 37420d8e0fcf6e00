"""Outlines as a DICOM segmentation (SEG), which identifies the patient."""

from collections.abc import Sequence
from pathlib import Path

from lungdet.output.viewers.dicom_writing import source_frames, writing
from lungdet.records import Result


def write_segmentation(path: Path, result: Result, classes: Sequence[str], annotated: bool = False) -> None:
    from lungdet.output.viewers.segmentation import segmentation  # highdicom is slow to import

    frames = source_frames(result.source, "a DICOM SEG", "masks")
    with writing(path, result.source, "a DICOM SEG", "masks") as stream:
        segmentation(result, classes, frames, annotated, path).save_as(stream, enforce_file_format=True)

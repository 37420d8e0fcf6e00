"""What writing either DICOM export needs: the scan's frames, and errors that name no patient."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from lungdet.errors import LungdetError
from lungdet.files import atomic
from lungdet.records import Source
from lungdet.scans.dicom import Frame, read_header
from lungdet.scans.series import read_frames


def source_frames(source: Source, what: str, alternative: str) -> list[Frame]:
    try:
        frames = read_frames(source) if source.files else []
    except LungdetError:  # a failed scan still gets a report that says so, which refers to its readable images
        frames = [frame for file in source.files for frame in read_header(file).frames]
    if not frames:
        raise LungdetError(
            f"{source.path} is not a readable DICOM series, which {what} needs. Use --export {alternative}."
        )
    return frames


@contextmanager
def writing(path: Path, source: Source, what: str, alternative: str) -> Iterator[BinaryIO]:
    from pydicom import config

    try:
        # pydicom and highdicom quote invalid tag values in their warnings, and such a value may be a patient's name.
        with warnings.catch_warnings(action="ignore"), config.disable_value_validation(), atomic(path) as stream:
            yield stream
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise LungdetError(
            f"{source.path} cannot get {what}: its study, series or instance UIDs are missing, or a header is "
            f"damaged ({type(error).__name__}). Export the series again, or use --export {alternative}."
        ) from None

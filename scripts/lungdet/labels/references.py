"""Which scan a DICOM label file was drawn on. It is never laid on a scan of another study."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import combinations

from lungdet.errors import LungdetError
from lungdet.labels.common import Labels
from lungdet.labels.names import ScanNames, label_stem
from lungdet.records import Source
from lungdet.scans.dicom import Frame, Header, read_header
from lungdet.scans.series import read_frames


def referred_scans(labels: Labels, names: ScanNames) -> list[Source]:
    """The scans that a file refers to: by its series, else by its images, else by its frame of reference."""
    found = [source for uid in labels.series for source in names.find_series(uid)]
    if (drawn_on := labels.drawn_on) is None:
        return found
    found = [source for source in found if not is_other_study(labels, source)]
    if not found:
        related = [source for source in names.find_study(drawn_on.study) if not is_other_study(labels, source)]
        found = [source for source in related if _shared_images(drawn_on.images() or drawn_on.listed(), source)]
        if not found and not labels.series:
            found = [source for source in related if _header(source).space in drawn_on.spaces]
    if len(found) > 1:  # several acquisitions in one series, or UIDs that an anonymiser has given out twice
        images = drawn_on.images() or drawn_on.listed()
        found = [source for source in found if _shared_images(images, source)] or found
    for name in filter(None, (labels.patient, label_stem(labels.path))):
        found = [source for source in names.find(name) if source in found] or found
    return found


def is_other_study(labels: Labels, source: Source) -> bool:
    """Whether a DICOM label file and a DICOM scan show that their coordinates have nothing to do with each other."""
    if labels.drawn_on is None or not source.real.files:
        return False
    drawn_on, header = labels.drawn_on, _header(source)
    other_study = bool(header.study and drawn_on.study) and header.study != drawn_on.study
    other_space = header.space not in drawn_on.spaces if header.space and drawn_on.spaces else None
    if header.series in labels.series:  # an anonymiser may have missed one of the two
        differs = other_study and bool(other_space)
    else:
        differs = other_study if other_space is None else other_space
    return differs and not _shared_images(drawn_on.images(), source)


def require_one_study(files: Sequence[Labels], source: Source) -> None:
    """Raise if one of a scan's label files is for another study. A converted scan does not say which is its own."""
    for labels in files:
        if is_other_study(labels, source):
            raise LungdetError(
                f"{labels} was drawn on another study or frame of reference, in which the same coordinates are "
                "another place. Give the scan that it was drawn on, or remove it."
            )
    placed = {labels.drawn_on.spaces: labels for labels in files if labels.drawn_on and labels.drawn_on.spaces}
    for (spaces, first), (other_spaces, second) in combinations(placed.items(), 2):
        if spaces.isdisjoint(other_spaces) and set(first.series).isdisjoint(second.series):
            raise LungdetError(
                f"{first} and {second} were drawn on different studies or frames of reference, so one is not for "
                "this scan. Name each after its own scan, or remove it."
            )


def _header(source: Source) -> Header:
    return read_header(source.real.files[0])


def _shared_images(images: set[tuple[str, int | None]], source: Source) -> int:
    frames: list[Frame] = []
    with suppress(LungdetError):  # reading the scan will say why
        frames = read_frames(source.real)
    numbered = {uid for uid, index in images if index is not None}
    own = {(frame.uid, frame.index if frame.uid in numbered else None) for frame in frames}
    return len(own & images)

"""Names and writes the viewer files of a run."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from lungdet.errors import LungdetError, WriteError
from lungdet.files import unused_name
from lungdet.identities import text_hash
from lungdet.output.ownership import written_by_lungdet
from lungdet.output.results import finding_count
from lungdet.output.viewers.masks import write_mask
from lungdet.output.viewers.slicer import write_markups
from lungdet.records import Result

log = logging.getLogger(__name__)

_SUFFIXES = {"slicer": ".mrk.json", "sr": ".dcm", "masks": ".nii.gz", "seg": ".dcm"}
_MAX_NAME_BYTES = 255  # the limit of all common file systems
_SHORTENED_BYTES = 120
_RESERVED = re.compile(r'[/\0<>:"\\|?*]' if os.name == "nt" else r"[/\0]")


def export_paths(scan_ids: Iterable[str], formats: Collection[str]) -> list[str]:
    """The files that `write_exports` will write, relative to the output folder."""
    scan_ids = list(scan_ids)
    return [f"{name}/{file}" for name in formats for file in _file_names(scan_ids, _SUFFIXES[name])]


def write_exports(
    folder: Path,
    results: Sequence[Result],
    formats: Collection[str],
    classes: Sequence[str],
    threshold: float | None,
    *,
    annotated: bool = False,
) -> None:
    """Write one file per scan and format, with its findings. With `annotated` they are the user's, without scores."""
    for name in formats:
        write, suffix = _writer(name), _SUFFIXES[name]
        files = _file_names([result.source.scan_id for result in results], suffix)
        for result, file in zip(results, files, strict=True):
            path, scan_id = folder / name / file, result.source.scan_id
            if os.path.lexists(path) and not written_by_lungdet(folder, path):  # it was saved there during the run
                path = unused_name(folder / "export") / name / file
            if path != folder / name / f"{scan_id}{suffix}":
                log.info("The %s file of %s is %s.", name, scan_id, path)
            findings = result.findings[: finding_count(result, threshold)]
            try:
                write(path, replace(result, findings=findings), classes, annotated)
            except WriteError:
                raise
            except LungdetError as error:
                log.warning("No %s file was written for %s: %s", name, scan_id, error)


def _writer(name: str) -> Callable[[Path, Result, Sequence[str], bool], None]:
    if name not in ("sr", "seg"):
        return {"slicer": write_markups, "masks": write_mask}[name]
    from lungdet.output.viewers import segmentation, structured_report  # highdicom is slow to import

    return {"sr": structured_report.write_structured_report, "seg": segmentation.write_segmentation}[name]


def _file_names(scan_ids: Sequence[str], suffix: str) -> list[str]:
    """`<scan_id><suffix>` where that is a valid and unique name, otherwise `<start of scan_id>~<hash><suffix>`."""
    stems = [_RESERVED.sub("_", scan_id) for scan_id in scan_ids]
    counts = Counter(map(_comparable, stems))
    taken: set[str] = set()
    names = []
    for scan_id, stem in zip(scan_ids, stems, strict=True):
        if counts[_comparable(stem)] > 1 or len(os.fsencode(stem + suffix)) > _MAX_NAME_BYTES:
            start = os.fsencode(stem)[:_SHORTENED_BYTES].decode(errors="ignore")
            digest = text_hash(scan_id)
            while _comparable(stem := f"{start}~{digest[:8]}") in counts or _comparable(stem) in taken:
                digest = text_hash(digest)
            taken.add(_comparable(stem))
        names.append(stem + suffix)
    return names


def _comparable(name: str) -> str:
    """Some file systems ignore case and Unicode form."""
    return unicodedata.normalize("NFC", name).casefold()

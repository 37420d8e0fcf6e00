"""Recognises the result files that lungdet wrote, so that a user's file of the same name is left alone.

The content decides, not a list of files, because older output folders have no such list.
"""

import csv
import hashlib
import json
import re
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lungdet.labels.formats.masks import EXPORTED_MASK

_HEAD_BYTES = 4096
_MAX_MARKUPS_BYTES = 50_000_000
_MARKUP_KEYS = {"type", "name", "coordinateSystem", "controlPoints"}
_ROI_KEYS = {*_MARKUP_KEYS, "coordinateUnits", "roiType", "center", "orientation", "size", "display"}
_MEASURED_ROI_KEYS = {*_ROI_KEYS, "measurements"}


def written_by_lungdet(folder: Path, path: Path) -> bool:
    """Whether `path`, in the output folder `folder`, is a result file. A file that another program saved is not."""
    first, *rest = path.relative_to(folder).parts
    recognise = _RESULTS.get(path.name, _is_detections_json)  # any other name is an output_filename
    if rest and first in _EXPORTS:
        recognise = _EXPORTS[first]
    try:
        return path.is_file() and not path.is_symlink() and recognise(path)
    except OSError:
        return False


def _starts_with(pattern: bytes, *siblings: str) -> Callable[[Path], bool]:
    """A standard format that other programs write too is ours only beside one of the `siblings` that we write."""

    def recognise(path: Path) -> bool:
        if siblings and not any(written_by_lungdet(path.parent, path.with_name(name)) for name in siblings):
            return False
        with path.open("rb") as stream:
            return re.match(pattern, stream.read(_HEAD_BYTES), re.DOTALL) is not None

    return recognise


def _is_detections_json(path: Path) -> bool:
    with path.open("rb") as stream:
        if stream.read(2) != b"[\n":
            return False
        line = stream.readline(10_000_000)
    return line == b"]\n" or re.fullmatch(rb'\{"scan_id": .*, "format_version": \d+[^{}]*\},?\n', line) is not None


def file_digest(path: Path) -> str:
    """What run.json records of the tables that users edit."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _is_as_recorded(path: Path) -> bool:
    run = path.with_name("run.json")
    return run.is_file() and file_digest(path).encode() in run.read_bytes()


def _is_unreviewed_findings(path: Path) -> bool:
    """With a verdict or an added row in it, or once a spreadsheet has saved it in its own way, it is the user's."""
    if _is_as_recorded(path):  # `measure` copies a review's verdicts
        return True
    if not _starts_with(rb"scan_id,status,warnings,finding,coordX,[\w,]+,verdict,[\w,]+\r\n")(path):
        return False
    try:
        with path.open(encoding="utf-8", newline="") as stream:
            rows = csv.DictReader(stream, strict=True)
            return all(
                row["verdict"] == "" and row["status"] and bool(row["score"]) == bool(row["coordX"]) for row in rows
            )
    except (ValueError, KeyError, csv.Error):
        return False


def _is_markups(path: Path) -> bool:
    """3D Slicer adds many keys when it saves a file, and the file then holds the user's corrections."""
    if not path.name.endswith(".mrk.json") or path.stat().st_size > _MAX_MARKUPS_BYTES:
        return False
    try:
        text = path.read_text(encoding="utf-8")
        content = json.loads(text)
        has_our_keys = [set(markup) in (_MARKUP_KEYS, _ROI_KEYS, _MEASURED_ROI_KEYS) for markup in content["markups"]]
        return bool(has_our_keys) and all(has_our_keys) and text == json.dumps(content, indent=2) + "\n"
    except (ValueError, KeyError, TypeError, RecursionError):
        return False


def _is_dicom(modality: str, path: Path) -> bool:
    from pydicom import config, dcmread

    try:
        with warnings.catch_warnings(action="ignore"), config.disable_value_validation():
            header = dcmread(path, stop_before_pixels=True, specific_tags=["Modality", "Manufacturer"])
            return path.suffix == ".dcm" and (header.Modality, header.Manufacturer) == (modality, "lungdet")
    except Exception:  # pydicom raises many types for a file that is not valid DICOM
        return False


_RESULTS = {
    "scans.csv": _starts_with(
        rb"scan_id,path,status,error(,warnings(,patient,day,date,series_number,slice_mm,kernel)?)?\r\n"
    ),
    "detections.csv": _starts_with(
        rb"seriesuid,coordX,coordY,coordZ,probability\r\n", "scans.csv", "run.json", "detections.json"
    ),
    "findings.csv": _is_unreviewed_findings,
    "growth.csv": _is_as_recorded,
    "visits.csv": _is_as_recorded,
    "passed_over.csv": _starts_with(rb"scan_id,path,chosen,reason,"),
    "run.json": _starts_with(rb'\{\n  "format_version": \d+,\n.*"(version|precision|settings)": '),
    "health.jsonl": _starts_with(rb'\Z|\{"format_version": \d+, "kind"'),
    "metrics.json": _starts_with(rb'\{\n  "format_version": \d+,\n  "cpm": '),
    "outcomes.csv": _starts_with(rb"scan_id,status,kind,index,coordX,[\w,]+,outcome,hit_by\r\n"),
    "froc.pdf": _starts_with(rb"%PDF-", "metrics.json", "outcomes.csv"),
    "outlines.csv": _starts_with(rb"scan_id,nodule,finding,dice,reference_mm3,"),
    "bland_altman.pdf": _starts_with(rb"%PDF-", "outlines.csv"),
    "report.html": _starts_with(rb"<!doctype html>.*<title>[^<]* \xc2\xb7 lungdet</title>"),
}
_EXPORTS: dict[str, Callable[[Path], bool]] = {
    "slicer": _is_markups,
    "sr": partial(_is_dicom, "SR"),
    "seg": partial(_is_dicom, "SEG"),
    "masks": _starts_with(EXPORTED_MASK),
}

"""Finding the label files at a path, and the scans that each is for. None is skipped in silence."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.common import Content, LabelOptions, Labels, listed
from lungdet.labels.formats.masks import instance_file
from lungdet.labels.formats.registry import ACCEPTED, File, open_labels
from lungdet.labels.layouts import DATASET_FILE, DATASTORE_FILE, described, is_proposal
from lungdet.labels.names import ScanNames, label_stem
from lungdet.labels.references import is_other_study, referred_scans
from lungdet.labels.tables.reading import from_text
from lungdet.labels.words import MASK_WORDS, meaning, reader_in, words
from lungdet.records import Source
from lungdet.scans.folders import walk
from lungdet.scans.formats import data_files, format_suffix, open_layers
from lungdet.scans.storage import archive_of, exists, is_folder

logger = logging.getLogger(__name__)

# Files that come with collections and programs, and hold no labels.
NO_LABELS = re.compile(
    r"(readme|licen[cs]e|citation|notes?|changelog|manifest|metadata|file_?hashes|seriesuids)([._ -].*)?"
    r"|thumbs\.db|desktop\.ini|dicomdir|~\$.*|datastore(_v2)?\.json|splits(_final)?\.(json|pkl)|dataset\.json"
    r"|.*(\.(md|rst|log|lock|py|sh|ipynb|html|tcia|ctbl|jsonl)|(colortable|\.schema)\.(txt|csv|tsv))",
    re.IGNORECASE,
)
# These may be labels in a form that is not read. They are a problem only if their scan has no other labels.
COMPANION_SUFFIXES = (".mrml", ".pdf", ".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff")
MOST_MASK_VALUES = 64
_SERIES_UID = re.compile(r"\d+(\.\d+){5,}")


@dataclass(frozen=True, eq=False)
class Match:
    """Labels, and the scans that they may be for."""

    labels: Labels
    candidates: list[Source]  # more than one makes it ambiguous
    retyped: Sequence[Source] = ()  # the candidates, where they fit only if a spreadsheet has changed the name
    is_certain: bool = False  # no spreadsheet can have changed what it was matched by


def files_at(path: Path) -> list[Path]:
    """All files in a folder or zip archive, or else the path itself."""
    if not is_folder(path) and archive_of(path) != path:
        return [path]
    return [file for files in walk(path, archives=True, special=True) for file in files]


def label_files_among_scans(path: Path, root: Path) -> set[Path]:
    """The files at `path` that would be taken for scans under `root`, spelled from `root`."""
    folder, top = _real(path), _real(root)
    if folder.is_relative_to(top) and folder != top:  # a place of their own, where only DICOM may be a scan
        here = root / folder.relative_to(top)
        return {file for file in files_at(here) if re.search(r"\.(?!dcm|dicom|ima)[a-z]+$", file.name.lower())}
    if not top.is_relative_to(folder) or not is_folder(root):
        return set()
    return {file for file in files_at(root) if file.suffix.lower() == ".mrb" or _is_mask(file, root)}


def _is_mask(file: Path, root: Path) -> bool:
    """By a hint in its path, unless its voxels are those of a scan."""
    if not format_suffix(file.name) and file.suffix.lower() not in (".npy", ".npz"):
        return False
    name, folders = label_stem(file), file.parent.relative_to(root).parts
    is_called_so = any(map(MASK_WORDS.fullmatch, (*words(name), *map(str.lower, folders))))
    in_mask_folder = any(MASK_WORDS.fullmatch(word) for folder in folders for word in words(folder))
    if not (is_called_so or in_mask_folder or reader_in(name) or meaning(name) == "nodule"):
        return False
    with suppress(LungdetError):
        sample = open_layers(file).sample
        if sample and (values := sample()).size:
            return bool(values.min() >= 0 and len(np.unique(values)) <= MOST_MASK_VALUES)
    return is_called_so


def find_labels(path: Path, names: ScanNames, options: LabelOptions, skip: Iterable[Path | None] = ()) -> list[Match]:
    """`path` is a label file, or a folder or zip archive of them. `skip` are paths that serve another purpose."""
    files = files_at(path)
    if files == [path]:
        options = described(path, options)
        # The only file is all that the user wants read, whatever else its collection holds.
        found = [replace(labels, rank="ordinary") for labels in open_labels(File(path), options)]
        return _with_lookalikes([_matched(labels, path.parent, names, options) for labels in found], names)

    volumes = [file for file in files if format_suffix(file.name)]
    taken = {_real(data) for volume in volumes for data in data_files(volume)}
    if names.has_files:
        taken |= {_real(file) for source in names.sources for file in (*source.files, source.path)}
    others = [_real(other) for other in skip if other and not _real(path).is_relative_to(_real(other))]
    sidecars = set(map(instance_file, volumes))
    found, skipped, images = [], [], 0
    for file in files:
        if (real := _real(file)) in taken or any(map(real.is_relative_to, others)):
            continue
        try:
            is_note = NO_LABELS.fullmatch(file.name) and not (format_suffix(file.name) or names.find(label_stem(file)))
            if is_note or _holds_no_labels(known := File(file)):
                if file not in sidecars and file.name not in (DATASET_FILE, DATASTORE_FILE):
                    skipped.append(file.name)
            elif known.is_other_dicom:
                images += 1
            else:
                found += open_labels(known, described(file, options))
        except LungdetError as error:
            # 3D Slicer saves a schema beside each of its tables, such as that of segment statistics.
            schema = file.with_suffix(f".schema{file.suffix}")
            is_companion = file.suffix.lower() in COMPANION_SUFFIXES or exists(schema)
            found.append(Labels.unreadable(file, str(error), rank="companion" if is_companion else "ordinary"))
    matches = _with_lookalikes([_matched(_unless_proposal(labels), path, names, options) for labels in found], names)
    unused = [m for m in matches if m.labels.rank == "companion" and not m.labels.series and len(m.candidates) != 1]
    matches = [match for match in matches if match not in unused]
    skipped += [match.labels.path.name for match in unused]
    if images:
        skipped.append(f"{images} other DICOM file(s)")
    if skipped:
        logger.info("Not read as labels in %s: %s.", path, listed(list(dict.fromkeys(skipped))))
    if not matches:
        raise LungdetError(f"{path} holds no label file. {ACCEPTED}")
    return matches


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # unlike Path.resolve, it does not raise on a loop of links


def _holds_no_labels(file: File) -> bool:
    """A data list, nnDetection's classes of a mask, dcm2niix's notes on a scan, or LIDC's reading of an X-ray."""
    keys = ("training", "validation", "instances", "ConversionSoftware", "segmentAttributes")
    return file.has(*keys) or file.xml_root == "IdriReadMessage"


def _unless_proposal(labels: Labels) -> Labels:
    if not is_proposal(labels.path):
        return labels
    error = f"{labels.path} is MONAI Label's draft, and the scan has no label in labels/final. Submit one."
    return Labels.unreadable(labels.path, error, rank="companion")


def _matched(labels: Labels, folder: Path, names: ScanNames, options: LabelOptions) -> Match:
    if labels.name:
        return _matched_rows(replace(labels, is_blind=labels.name in names.pseudonyms), names)
    if labels.names_slice and (slices := names.find_slice(labels.series[0])):
        scan, file = slices[0]
        only_slice = Source(scan.scan_id, scan.path, (file,))  # so that the whole series is not read for each slice
        return Match(replace(labels, read=lambda _: labels.read(only_slice)), [source for source, _ in slices])
    candidates = referred_scans(labels, names)
    if not candidates:
        extras = (*(options.classes or ()), *(options.structures or ()))
        # LIDC-IDRI's 069.xml is not for its patient 69.
        candidates = names.find_file(labels.path, folder, extras, by_number=not labels.series)
        if labels.patient and len(candidates) != 1:
            candidates = names.find(labels.patient) or candidates
        if labels.series:  # it is for a series that is not here, unless that was converted or the file is named so
            named = names.find(label_stem(labels.path))
            candidates = [s for s in candidates if s in named or not (s.files or _SERIES_UID.fullmatch(s.scan_id))]
        candidates = [source for source in candidates if not is_other_study(labels, source)]
    if len(candidates) == 1 and not labels.series:
        name = names.describes(labels.path, candidates[0])
        return Match(_with_file_name(labels, name, labels.path.relative_to(folder)), candidates)
    return Match(labels, candidates)


def _matched_rows(labels: Labels, names: ScanNames) -> Match:
    exact = names.find(labels.name) or names.find(from_text(labels.name))
    retyped = names.find_retyped(labels.name)
    by_key = [source for key in labels.keys for source in names.find(key)]
    if by_key and (not exact + retyped or set(by_key) <= {*exact, *retyped}):
        return Match(labels, by_key, is_certain=True)
    if exact:
        return Match(labels, exact)
    return Match(labels, retyped or names.find_row(labels.name), retyped)


def _with_lookalikes(matches: list[Match], names: ScanNames) -> list[Match]:
    """If 1.10 has no rows, a spreadsheet may have renamed them to 1.1. The rows of 1.1 are then ambiguous."""
    named = {source.scan_id for match in matches for source in match.candidates}

    def lost(match: Match) -> list[Source]:
        if match.is_certain or not match.labels.name:
            return []
        return [source for source in names.find_retyped(match.labels.name) if source.scan_id not in named]

    return [replace(match, candidates=match.candidates + lost(match)) for match in matches]


def _with_file_name(labels: Labels, name: str, path: Path) -> Labels:
    """A file's `path` may say who made it, and its `name` what it shows, where its content does not."""
    reader = reader_in(path.as_posix())

    def read(source: Source | None) -> Content:
        content = labels.read(source)
        annotations = []
        for annotation in content.annotations:
            names = annotation.names
            if name and meaning(*names) == "generic":
                names = (name, *names)
            annotations.append(replace(annotation, reader=annotation.reader or reader, names=names))
        # One mask for each structure is a segmentation in several files.
        if content.naming == "values" and not content.names and meaning(name) != "generic":
            content = replace(content, naming="segments")
        return replace(content, annotations=annotations, reader=reader)

    return replace(labels, read=read)

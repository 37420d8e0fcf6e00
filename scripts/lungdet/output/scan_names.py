"""The names that people know their scans by. The id of a DICOM series is its UID, which nobody knows."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path

from lungdet.identities import text_hash
from lungdet.records import Source
from lungdet.scans.discovery import plain_id

_UID = re.compile(r"\d+(\.\d+){5,}")
# Folders that programs name: after a UID, a date or a series number as TCIA does, or after what they hold.
_GENERATED = re.compile(
    rf"({_UID.pattern}|\d\d-\d\d-\d{{4}}|\d+\.0{{6}}-).*|dicom|dcm|ct|scans?|images?|data|series|study|(s[te]|sdy|ser)\d+",
    re.IGNORECASE,
)
_LAST_DIGITS = 8


def scan_names(sources: Sequence[Source]) -> dict[str, str]:
    """A different name for each scan id: the id itself or, for a series known by its UID, the name of its folder.

    Names come from paths alone, never from a DICOM tag.
    """
    folders = [_folder(source) for source in sources]
    levels = zip(*(folder.parts for folder in folders), strict=False)
    shared = len(list(takewhile(lambda level: len(set(level)) == 1, levels)))
    names = {source.scan_id: _name(source, folder, shared) for source, folder in zip(sources, folders, strict=True)}
    names |= {scan_id: f"{names[scan_id]} (…{scan_id[-_LAST_DIGITS:]})" for scan_id in ambiguous(names)}
    return names | {scan_id: scan_id for scan_id in ambiguous(names)}


def ambiguous(names: Mapping[str, str]) -> list[str]:
    """The scan ids whose name another scan has too."""
    counts = Counter(names.values())
    return [scan_id for scan_id, name in names.items() if counts[name] > 1]


def _folder(source: Source) -> Path:
    path = Path(os.path.normpath(source.path.absolute()))
    return path if source.files else path.parent


def _name(source: Source, folder: Path, shared: int) -> str:
    """From the folder that is named after the patient, or else from where the scans' paths part."""
    if not source.files and (own_id := plain_id(source.scan_id)) != source.scan_id:  # several files have its name
        return "/".join([*folder.parts[shared:], own_id])
    if not (source.files and _UID.match(source.scan_id)):
        return source.scan_id
    parts = folder.parts[1:]
    of_patient = [index for index, part in enumerate(parts) if text_hash(part) in source.patient_hashes]
    first = max(of_patient, default=shared - 1)
    own = [part for part in parts[first:] if not _GENERATED.fullmatch(part)]
    above = [part for part in parts[:first] if not _GENERATED.fullmatch(part)]
    return "/".join(own or above[-1:]) or source.scan_id

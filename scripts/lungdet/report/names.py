"""The names that head scans in a report: those of findings.csv, made easier to read."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from lungdet.output.scan_names import scan_names
from lungdet.records import Source
from lungdet.scans.dicom import read_dataset

_LONG_UID = re.compile(r"\d+(?:\.\d+){5,}")
_UID_END = 12


def headings(sources: Sequence[Source]) -> dict[str, str]:
    """A different one for each scan id. A UID is cut to its end, and series that share a folder are described."""
    names = scan_names(sources)
    short = {scan_id: _LONG_UID.sub(_shortened, name) for scan_id, name in names.items()}
    counts, sharing = Counter(short.values()), Counter(source.path for source in sources)
    names = {scan_id: name if counts[name] == 1 else names[scan_id] for scan_id, name in short.items()}
    for source in sources:
        if source.files and sharing[source.path] > 1 and (series := _series(source)):
            names[source.scan_id] += f" · {series}"
    return names


def with_headings(message: str, names: Mapping[str, str]) -> str:
    """A message of an evaluation, with each quoted scan id replaced by its heading."""
    return re.sub(r"(?<= ')[^']+(?=')", lambda quoted: names.get(quoted[0], quoted[0]), message)


def _shortened(uid: re.Match[str]) -> str:
    return f"…{uid[0][-_UID_END:]}" if len(uid[0]) > 2 * _UID_END else uid[0]


def _series(source: Source) -> str:
    """Its number and description. No tag that identifies the patient may reach a report."""
    from pydicom import config

    try:
        with warnings.catch_warnings(action="ignore"), config.disable_value_validation():
            header = read_dataset(source.files[0])
            number, description = header.get("SeriesNumber"), header.get("SeriesDescription")
    except Exception:  # a damaged file raises almost any type, and the scan's own status says so
        return ""
    return ", ".join(str(part) for part in (number and f"series {number}", description) if part)

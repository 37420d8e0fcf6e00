"""The warnings of scans, prepared for reports and exported files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from lungdet.records import Result, Source
from lungdet.scans.reading import stored_files
from lungdet.scans.redaction import without_paths

_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)*")


@dataclass
class WarningGroup:
    """The scans that have the same warning, apart from the numbers in it."""

    kind: str
    message: str  # that of the first scan, without its path
    scan_ids: list[str] = field(default_factory=list)


def warning_groups(results: Iterable[Result]) -> list[WarningGroup]:
    """The warnings of a cohort, the most frequent first."""
    groups: dict[tuple[str, str], WarningGroup] = {}
    for result in results:
        for event in result.warning_events:
            message = _about_this_scan(event.message, result.source)
            group = groups.setdefault((event.kind, _NUMBER.sub("0", message)), WarningGroup(event.kind, message))
            if group.scan_ids[-1:] != [result.source.scan_id]:
                group.scan_ids.append(result.source.scan_id)
    return sorted(groups.values(), key=lambda group: -len(group.scan_ids))


def shareable_warnings(result: Result) -> list[str]:
    """The warnings of one scan without this computer's paths, for files that are sent elsewhere."""
    if not result.warnings:
        return []
    files = stored_files(result.source)
    return [_about_this_scan(message, result.source, files) for message in result.warnings]


def _about_this_scan(message: str, source: Source, files: Iterable[Path] = ()) -> str:
    message = without_paths(message, source, "this scan", () if source.original else files)
    message = re.sub(r"(\A|\. )this scan", r"\1This scan", message)
    return message.encode(errors="backslashreplace").decode()

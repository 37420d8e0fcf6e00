"""Which viewer files a run writes."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from lungdet.errors import LungdetError, WriteError
from lungdet.output.viewers.slicer import write_markups
from lungdet.output.viewers.structured_report import write_structured_report
from lungdet.records import Result

log = logging.getLogger(__name__)

_FORMATS = {"slicer": (write_markups, ".mrk.json"), "sr": (write_structured_report, ".dcm")}


def write_exports(
    folder: Path, results: Sequence[Result], formats: Collection[str], classes: Sequence[str], threshold: float | None
) -> None:
    """One file a scan and format, with the findings that reach `threshold`."""
    for name in formats:
        write, suffix = _FORMATS[name]
        for result in results:
            shown = replace(result, findings=result.findings[result.findings.scores >= (threshold or 0)])
            try:
                write(folder / name / f"{result.source.scan_id.replace('/', '_')}{suffix}", shown, classes)
            except WriteError:
                raise
            except LungdetError as error:
                log.warning("No %s file for %s: %s", name, result.source.scan_id, error)

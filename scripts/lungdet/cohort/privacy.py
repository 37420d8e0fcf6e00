"""With the key `pseudonyms`, names end here: what the tasks get of scans and labels holds none."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from lungdet.errors import LungdetError
from lungdet.labels.common import Unlabelled
from lungdet.labels.names import PSEUDONYM
from lungdet.labels.study import Study
from lungdet.output.predictions import Predictions
from lungdet.records import Case, Event, Result, Source
from lungdet.scans.pseudonyms import Key
from lungdet.settings import Settings

C = TypeVar("C", bound=Case)

_READERS = ("lungdet.scans.", "lungdet.labels.")  # they work before there are pseudonyms
_SEE_CHECK = "`lungdet check` with the same keys gives the names, on the terminal."
_NAMELESS = ("assumed_size", "empty_class", "unknown_class", "unknown_structure")
_WITHOUT_NAMES = {
    "unmatched_labels": "Some labels name no scan, so they are not used.",
    "unreadable_labels": "A label file cannot be read.",
    "unreviewed_scans": "Some scans have no verdict or no usable result. They are left out, and not taken as healthy.",
    "retyped_ids": "Some ids seem to be changed by a spreadsheet.",
    "reviewers_disagree": "The reviewers disagree. A nodule that another file rejects is an excluded finding.",
    "hidden_labels": "Markups that are hidden in 3D Slicer are excluded findings, not nodules.",
    "sizes_lost": "Some labels are in .fcsv files, which keep no sizes.",
}


def with_absolute_paths(settings: Settings) -> Settings:
    """A relative path, such as `1`, could not be told from the other words of a message about its scan."""
    if not settings.pseudonyms:
        return settings
    names = ("input", "dataset_dir", "data_list_file_path", "annotations", "excluded")
    paths: dict[str, Any] = {name: path.absolute() for name in names if (path := getattr(settings, name))}
    return replace(settings, **paths)


def scans_by_pseudonym(settings: Settings, sources: Sequence[Source]) -> dict[str, Source]:
    """The other names that labels may use for these scans."""
    return Key(settings.pseudonyms).scans_by_pseudonym(sources) if settings.pseudonyms else {}


def hidden_cases(cases: Sequence[C], settings: Settings) -> list[C]:
    """The cases under their pseudonyms, if the keys ask for those."""
    if not settings.pseudonyms:
        return list(cases)
    hide = partial(Key(settings.pseudonyms).hide, [case.source for case in cases])
    if os.environ.get("WORLD_SIZE", "1") == "1":
        sources = hide()
    else:
        from lungdet.distributed import from_main_process  # imports torch, which `check` and `score` do without

        sources = from_main_process(hide)
    return [_hidden_case(case, source) for case, source in zip(cases, sources, strict=True)]


def hidden_study(study: Study, settings: Settings) -> Study:
    """As `hidden_cases`. Messages about labels quote files and cells, so each gives way to one that does not."""
    if not settings.pseudonyms:
        return study
    cases = [*study.training, *study.set_aside, *study.validation, *study.testing]
    hidden = dict(zip(cases, hidden_cases(cases, settings), strict=True))
    names = ("training", "set_aside", "validation", "testing")
    sections: dict[str, Any] = {name: [hidden[case] for case in getattr(study, name)] for name in names}
    if study.validation is study.testing:
        sections["validation"] = sections["testing"]
    unlabelled = {case.source.scan_id: own for case, own in hidden.items() if isinstance(own, Unlabelled)}
    problems = [
        unlabelled[event.details["scan_id"]].problem if event.kind == "no_labels" else hidden_event(event)
        for event in study.problems
    ]
    return replace(study, **sections, problems=problems, warnings=[*map(hidden_event, study.warnings)])


def hidden_predictions(predictions: Predictions, cases: Sequence[Case], key_file: Path) -> Predictions:
    """Those that were made under real names keep their statuses, and lose their messages."""
    key = Key(key_file)
    pseudonyms = key.pseudonyms_by_id() | {case.source.real.scan_id: case.source.scan_id for case in cases}
    sources = {case.source.scan_id: case.source for case in cases}  # for the report's pictures
    if all(PSEUDONYM.fullmatch(result.source.scan_id) for result in predictions.results):
        known = [replace(one, source=sources.get(one.source.scan_id, one.source)) for one in predictions.results]
        return replace(predictions, results=known)
    results = []
    for result in predictions.results:
        if (name := pseudonyms.get(result.source.scan_id)) is None:
            raise LungdetError(
                f"The key has no pseudonym for the predictions' scan {result.source.scan_id}. Give the scans with "
                "--dataset_dir, or remove its predictions."
            )
        events = tuple(Event(event.kind, "See the predictions' own file.", event.status) for event in result.events)
        results.append(Result(sources.get(name, Source(name, Path(name))), result.findings, events))
    return Predictions(results, predictions.complete, frozenset(pseudonyms[name] for name in predictions.assumed))


def hidden_event(event: Event) -> Event:
    """An event about labels, without their names."""
    if event.kind in _NAMELESS:
        return event
    message = _WITHOUT_NAMES.get(event.kind, f"The labels give the warning {event.kind}.")
    return Event(event.kind, f"{message} {_SEE_CHECK}", event.status)


def _hidden_case(case: C, source: Source) -> C:
    if case.source.original:
        return case
    if isinstance(case, Unlabelled):
        return replace(case, source=source, reason=f"it has no usable labels. {_SEE_CHECK}")
    return replace(case, source=source)


@contextmanager
def nameless_reader_logs() -> Iterator[None]:
    """Within this, the lines that the readers log keep their wording and their counts, and lose their other values."""
    make_record = logging.getLogRecordFactory()

    def without_names(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = make_record(*args, **kwargs)
        if (record.name or "").startswith(_READERS) and record.args:
            record.args = tuple(value if isinstance(value, int | float) else "(hidden)" for value in record.args)
        return record

    logging.setLogRecordFactory(without_names)
    try:
        yield
    finally:
        logging.setLogRecordFactory(make_record)

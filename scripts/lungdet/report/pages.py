"""report.html: what each kind of page shows. The templates lay it out."""

from __future__ import annotations

import base64
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np

from lungdet.assessment.lung_rads import tenths
from lungdet.files import write_bytes, write_text
from lungdet.followup.best_series import PassedOver
from lungdet.output.folder import FOLLOW_UP
from lungdet.output.scan_names import ambiguous, scan_names
from lungdet.output.scan_warnings import warning_groups
from lungdet.phrases import counted, score_text
from lungdet.records import Case, Column, Event, Measurement, Result, Source
from lungdet.report import locations
from lungdet.report.cohort import by_priority, round_robin, scan_entries, severity, warning_kinds
from lungdet.report.locations import GALLERY
from lungdet.report.patients import patient_parts
from lungdet.report.pictures import LUNG_WINDOW, SIDE, picture_window
from lungdet.report.store import PictureStore, Reader, draw
from lungdet.report.volume_plot import volume_plot
from lungdet.scans.dicom_files import read_dataset
from lungdet.scoring.evaluation import Evaluation

if TYPE_CHECKING:  # `score` does without torch
    from lungdet.followup.patient import Patient

_LONG_UID = re.compile(r"\d+(?:\.\d+){5,}")
_UID_END = 12


def write_evaluation_report(
    output_dir: Path,
    evaluation: Evaluation,
    results: Sequence[Result],
    provenance: Mapping[str, Any],
    read: Reader | None,
    *,
    store: PictureStore | None = None,
) -> None:
    """Also writes the figures as PDF. Predictions from a file have no `store`, and get no table of findings."""
    from lungdet.report import charts  # matplotlib is slow to import, and detection does not need it

    write_bytes(output_dir / "froc.pdf", charts.pdf(charts.froc(evaluation)))
    if evaluation.metrics["outlines"] is not None:
        write_bytes(output_dir / "bland_altman.pdf", charts.pdf(charts.bland_altman(evaluation)))
    matches = evaluation.matches
    threshold = (evaluation.metrics["operating_point"] or {}).get("threshold")
    hits, misses, false = [], [], []
    for match in matches:
        own_hits, own_misses = locations.hits_and_misses(match, threshold)
        hits += own_hits
        misses += own_misses
        false += locations.false_positives(match)
    hits.sort(key=lambda location: -(location.score or 0))
    false.sort(key=lambda location: -(location.score or 0))
    misses.sort(key=lambda location: (location.score is not None, -location.box[3:].mean()))
    evenly_spaced = np.linspace(0, len(hits) - 1, min(GALLERY, len(hits))).round().astype(int)
    galleries = {"misses": misses[:GALLERY], "false": false[:GALLERY], "hits": [hits[i] for i in evenly_spaced]}

    names = _headings([match.case.source for match in matches])
    results = [result for result in results if result.source.scan_id in names]
    scans = []
    if store is not None or any(result.measurements for result in results):
        scans = scan_entries([match.result for match in matches], threshold, matches=matches)
    shown = chain(*galleries.values(), by_priority(scans))
    _write(
        output_dir,
        "evaluation",
        provenance=provenance,
        m=evaluation.metrics,
        chart=charts.svg(charts.froc(evaluation)),
        agreement=charts.svg(charts.bland_altman(evaluation)) if evaluation.outlines else None,
        dice={(pair.scan_id, pair.finding): pair.dice for pair in evaluation.outlines},
        galleries=galleries,
        totals={"hits": len(hits), "misses": len(misses), "false": evaluation.metrics["false_positives"]},
        scans=scans,
        names=names,
        warnings=[_with_headings(warning, names) for warning in evaluation.metrics["warnings"]],
        pictures=draw(shown, read, store, picture_window(provenance)),
        unusable=sorted((result for result in results if not result.usable), key=severity),
        warning_groups=warning_groups(results),
        warned={result.source.scan_id: warning_kinds(result) for result in results},
        noun=_noun(threshold),
    )


def write_detection_report(
    output_dir: Path,
    results: Sequence[Result],
    provenance: Mapping[str, Any],
    read: Reader | None,
    threshold: float | None,
    *,
    store: PictureStore | None = None,
    annotated: bool = False,
    passed_over: Sequence[PassedOver] = (),
    patients: Sequence[Patient] | None = None,
) -> None:
    """With `annotated`, the findings are the user's own, which have no scores. With `patients` it is a follow-up's."""
    scans = scan_entries(results, threshold, annotated=annotated)
    pictures = draw(by_priority(scans), read, store, picture_window(provenance))
    parts = patient_parts(patients or ())
    if parts and store:
        rows = round_robin([own for _, own in parts])
        places = (location for row in rows for location in row.locations if location)
        pictures |= draw(places, None, PictureStore(store.folder / FOLLOW_UP), close_ups=True)
    sources = {one.source.scan_id: one.source for one in results} | {
        one.source.scan_id: one.source for one in passed_over
    }
    _write(
        output_dir,
        "detection" if patients is None else "follow_up",
        patients=parts,
        passed_over=passed_over,
        provenance=provenance,
        threshold=threshold,
        annotated=annotated,
        noun="annotation" if annotated else _noun(threshold),
        scans=scans,
        names=_headings(list(sources.values())),
        statuses=Counter(result.status for result in results),
        warning_groups=warning_groups(results),
        pictures=pictures,
    )


def write_training_report(
    output_dir: Path,
    steps: Sequence[Mapping[str, Any]],
    validations: Sequence[Mapping[str, Any]],
    events: Sequence[Mapping[str, Any]],
    provenance: Mapping[str, Any],
    verdict: str = "",
) -> None:
    """`verdict` says which weights were kept, and whether training helped."""
    from lungdet.report import charts

    skipped, by_kind = defaultdict(list), defaultdict(list)
    for step in steps:
        if step["skipped"]:
            skipped[step["skipped"]].append(step["step"])
    for event in events:
        by_kind[event["kind"]].append(event)
    recent = [step["loss"] for step in steps[-50:] if step["loss"] is not None]
    _write(
        output_dir,
        "training",
        provenance=provenance,
        verdict=verdict,
        steps=len(steps),
        recent=recent,
        scaled=any(step["loss_scale"] is not None for step in steps),
        best=next((v for v in reversed(validations) if v["best"] and v["cpm"] is not None), None),
        validations=validations,
        skipped=skipped,
        events=by_kind,
        chart=charts.svg(charts.training(steps, validations)) if steps else None,
    )


def write_label_report(
    output_dir: Path,
    cases: Sequence[Case],
    problems: Mapping[str, Sequence[Event]],
    read: Reader | None,
    failing_kinds: Collection[str] = ("patient_overlap",),
    plan: Mapping[str, Any] | None = None,
) -> None:
    """`problems` holds each scan's events. Warnings of the `failing_kinds` count as problems too."""
    provenance = {"plan": plan}
    by_id = {case.source.scan_id: case for case in cases}
    scans: list[dict[str, Any]] = []
    for scan_id in dict.fromkeys([*by_id, *filter(None, problems)]):  # a scan that was not found has only problems
        case, events = by_id.get(scan_id), problems.get(scan_id, ())
        nodules = locations.nodules(case) if case else []
        errors = sum(event.is_error or event.kind in failing_kinds for event in events)
        scans.append({"scan_id": scan_id, "case": case, "events": events, "locations": nodules, "problems": errors})
    scans.sort(key=lambda scan: (not scan["problems"], not scan["events"]))
    _write(
        output_dir,
        "labels",
        provenance=provenance,
        cases=cases,
        scans=scans,
        general=problems.get("", ()),
        warning_groups=warning_groups(
            Result(scan["case"].source, events=tuple(scan["events"])) for scan in scans if scan["case"]
        ),
        diameters=sorted(size for case in cases for size in case.nodules.diameters.tolist()),
        names=_headings([case.source for case in cases]),
        pictures=draw(round_robin([scan["locations"] for scan in scans]), read, None, picture_window(provenance)),
    )


def _headings(sources: Sequence[Source]) -> dict[str, str]:
    """Each scan's name in findings.csv, with a UID cut to its end. Series that share a folder are described."""
    full = scan_names(sources)
    names = {scan_id: _LONG_UID.sub(_shortened, name) for scan_id, name in full.items()}
    names |= {scan_id: full[scan_id] for scan_id in ambiguous(names)}
    sharing = Counter(source.path for source in sources)
    for source in sources:
        if source.files and sharing[source.path] > 1 and (series := _series(source)):
            names[source.scan_id] += f" · {series}"
    return names


def _with_headings(message: str, names: Mapping[str, str]) -> str:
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
    parts = [f"series {number}"] if number else []
    if description:
        parts.append(str(description))
    return ", ".join(parts)


def _noun(threshold: float | None) -> str:
    return "detection" if threshold is None else "finding"


def _cell(value: Any, column: Column) -> str:
    """A measurement for people to read, which is one decimal shorter than in findings.csv."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if column.decimals is None:
        return str(value)
    return f"{value:z,.{max(column.decimals - 1, 0)}f}"


def _write(output_dir: Path, page: str, **content: Any) -> None:
    content["window_hu"] = picture_window(content["provenance"])
    write_text(output_dir / "report.html", _environment().get_template(f"{page}.html").render(content))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, cell=_cell, score=score_text)
    environment.filters.update(base64=lambda data: base64.b64encode(data).decode())
    environment.globals.update(SIDE=SIDE, LUNG_WINDOW=LUNG_WINDOW, COLUMNS=Measurement.columns())
    environment.globals.update(annotated=False, dice={}, volume_plot=volume_plot, tenths=tenths)
    return environment

"""report.html: what each kind of page shows. The templates lay it out."""

import base64
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lungdet.files import write_bytes, write_text
from lungdet.output.scan_warnings import warning_groups
from lungdet.phrases import counted, score_text
from lungdet.records import Case, Column, Event, Measurement, Result
from lungdet.report import locations
from lungdet.report.cohort import by_priority, round_robin, scan_entries, severity, warning_kinds
from lungdet.report.locations import GALLERY, Location
from lungdet.report.names import headings, with_headings
from lungdet.report.pictures import LUNG_WINDOW, SIDE, picture_window
from lungdet.report.store import PictureStore, Reader, draw
from lungdet.scoring.evaluation import Evaluation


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
    matches, point = evaluation.matches, evaluation.metrics["operating_point"]
    threshold = point["threshold"] if point else None
    by_scan = [locations.hits_and_misses(match, threshold) for match in matches]
    hits: list[Location] = sorted((hit for own, _ in by_scan for hit in own), key=lambda hit: -(hit.score or 0))
    misses = [miss for _, own in by_scan for miss in own]
    misses.sort(key=lambda location: (location.score is not None, -location.box[3:].mean()))
    false = [location for match in matches for location in locations.false_positives(match)]
    galleries = {
        "misses": misses[:GALLERY],
        "false": sorted(false, key=lambda location: -(location.score or 0))[:GALLERY],
        "hits": [hits[i] for i in np.linspace(0, len(hits) - 1, min(GALLERY, len(hits))).round().astype(int)],
    }
    listed = {match.case.source.scan_id for match in matches}
    results = [result for result in results if result.source.scan_id in listed]
    has_findings = store is not None or any(result.measurements for result in results)
    scans = scan_entries([match.result for match in matches], threshold, matches=matches) if has_findings else []
    names = headings([match.case.source for match in matches])
    shown = [*(one for gallery in galleries.values() for one in gallery), *by_priority(scans)]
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
        warnings=[with_headings(warning, names) for warning in evaluation.metrics["warnings"]],
        pictures=draw(shown, read, store, picture_window(provenance)),
        unusable=sorted((result for result in results if not result.usable), key=severity),
        warning_groups=warning_groups(results),
        warned={result.source.scan_id: warning_kinds(result) for result in results},
        noun="detection" if threshold is None else "finding",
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
) -> None:
    """With `annotated`, the findings are the user's own annotations, which have no scores."""
    scans = scan_entries(results, threshold, annotated=annotated)
    _write(
        output_dir,
        "detection",
        provenance=provenance,
        threshold=threshold,
        annotated=annotated,
        noun="annotation" if annotated else "detection" if threshold is None else "finding",
        scans=scans,
        names=headings([result.source for result in results]),
        statuses=Counter(result.status for result in results),
        warning_groups=warning_groups(results),
        pictures=draw(by_priority(scans), read, store, picture_window(provenance)),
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
    by_id, provenance = {case.source.scan_id: case for case in cases}, {"plan": plan} if plan else {}
    scans: list[dict[str, Any]] = []
    for scan_id in dict.fromkeys([*by_id, *filter(None, problems)]):  # a scan that was not found has only problems
        case, events = by_id.get(scan_id), problems.get(scan_id, ())
        nodules = locations.nodules(case) if case else []
        scans.append({"scan_id": scan_id, "case": case, "events": events, "locations": nodules})
        scans[-1]["problems"] = sum(e.is_error or e.kind in failing_kinds for e in events)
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
        names=headings([case.source for case in cases]),
        pictures=draw(round_robin([scan["locations"] for scan in scans]), read, None, picture_window(provenance)),
    )


def _cell(value: Any, column: Column) -> str:
    """A measurement for people to read, which is one decimal shorter than in findings.csv."""
    if value is None:
        return "\N{EN DASH}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return str(value) if column.decimals is None else f"{value:z,.{max(column.decimals - 1, 0)}f}"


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
    environment.globals.update(annotated=False, dice={})
    return environment

"""report.html: what each kind of page shows, and in which order. The templates lay it out."""

import base64
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lungdet.files import write_text
from lungdet.output.report.pictures import PIXELS, WINDOW_HU, Location, Reader, render_pictures
from lungdet.output.scan_warnings import warning_groups
from lungdet.records import Case, Event, Result
from lungdet.scoring.evaluation import Evaluation
from lungdet.scoring.matching import Match, Outcome
from lungdet.scoring.wording import counted

GALLERY = 12  # the number shown of each of hits, misses and false positives
FINDINGS_PER_PAGE = 5000  # shared among the scans, so that a large cohort's page still opens quickly
FINDINGS_PER_SCAN = 20


def write_evaluation_report(
    output_dir: Path,
    evaluation: Evaluation,
    results: Sequence[Result],
    provenance: Mapping[str, Any],
    read: Reader | None,
) -> None:
    from lungdet.output.report import charts  # matplotlib is slow to import, and detection does not need it

    point = evaluation.metrics["operating_point"]
    threshold = point["threshold"] if point else -np.inf
    hits: list[Location] = []
    misses: list[Location] = []
    for match in evaluation.matches:
        for location in _nodules(match, threshold):
            (misses if location.note else hits).append(location)
    hits.sort(key=lambda location: -(location.score or 0))
    misses.sort(key=lambda location: (location.score is not None, -location.box[3:].mean()))
    false = [location for match in evaluation.matches for location in _false_positives(match)]
    galleries = {
        "misses": misses[:GALLERY],
        "false": sorted(false, key=lambda location: -(location.score or 0))[:GALLERY],
        "hits": [hits[i] for i in np.linspace(0, len(hits) - 1, min(GALLERY, len(hits))).round().astype(int)],
    }
    listed = {match.case.source.scan_id for match in evaluation.matches}
    results = [result for result in results if result.source.scan_id in listed]
    _write(
        output_dir,
        "evaluation",
        provenance=provenance,
        m=evaluation.metrics,
        chart=charts.svg(charts.froc(evaluation)),
        galleries=galleries,
        totals={"hits": len(hits), "misses": len(misses), "false": evaluation.metrics["false_positives"]},
        pictures=render_pictures([location for locations in galleries.values() for location in locations], read),
        unusable=sorted((result for result in results if not result.usable), key=_severity),
        warning_groups=warning_groups(results),
        warned={result.source.scan_id: _warning_kinds(result) for result in results},
    )


def write_detection_report(
    output_dir: Path,
    results: Sequence[Result],
    provenance: Mapping[str, Any],
    read: Reader | None,
    threshold: float | None,
) -> None:
    cut = -np.inf if threshold is None else threshold
    limit = int(np.clip(FINDINGS_PER_PAGE // max(1, len(results)), 3, FINDINGS_PER_SCAN))
    scans: list[dict[str, Any]] = []
    for result in sorted(results, key=lambda r: (min(_severity(r), 2), -r.findings.scores.max(initial=-np.inf))):
        above = int((result.findings.scores >= cut).sum())
        shown = result.findings[: min(max(above, 1), limit)]  # without findings, show the best detection
        locations = [
            Location(result.source, detection=box, score=score, note="" if score >= cut else "Below the threshold")
            for box, score in zip(shown.boxes, shown.scores.tolist(), strict=True)
        ]
        scans.append({"result": result, "above": above, "kinds": _warning_kinds(result), "locations": locations})
    _write(
        output_dir,
        "detection",
        provenance=provenance,
        threshold=threshold,
        scans=scans,
        statuses=Counter(result.status for result in results),
        warning_groups=warning_groups(results),
        pictures=render_pictures(_round_robin([scan["locations"] for scan in scans]), read),
    )


def write_training_report(
    output_dir: Path,
    steps: Sequence[Mapping[str, Any]],
    validations: Sequence[Mapping[str, Any]],
    events: Sequence[Mapping[str, Any]],
    provenance: Mapping[str, Any],
) -> None:
    from lungdet.output.report import charts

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
) -> None:
    """`problems` holds each scan's events. Warnings of the `failing_kinds` count as problems too."""
    by_id = {case.source.scan_id: case for case in cases}
    scans: list[dict[str, Any]] = []
    for scan_id in dict.fromkeys([*by_id, *filter(None, problems)]):  # a scan that was not found has only problems
        case, events = by_id.get(scan_id), problems.get(scan_id, ())
        locations = [Location(case.source, nodule=box) for box in case.nodules.boxes] if case else []
        scans.append({"scan_id": scan_id, "case": case, "events": events, "locations": locations})
        scans[-1]["problems"] = sum(e.is_error or e.kind in failing_kinds for e in events)
    scans.sort(key=lambda scan: (not scan["problems"], not scan["events"]))
    _write(
        output_dir,
        "labels",
        provenance={},
        cases=cases,
        scans=scans,
        general=problems.get("", ()),
        warning_groups=warning_groups(
            Result(scan["case"].source, events=tuple(scan["events"])) for scan in scans if scan["case"]
        ),
        diameters=sorted(size for case in cases for size in case.nodules.diameters.tolist()),
        pictures=render_pictures(_round_robin([scan["locations"] for scan in scans]), read),
    )


def _nodules(match: Match, threshold: float) -> Iterator[Location]:
    """The location of each nodule. Those that count as missed have a note."""
    source, detections = match.case.source, match.result.findings
    for box, hit in zip(match.case.nodules.boxes, match.hits, strict=True):
        if hit < 0:
            yield Location(source, box, note="No detection" if match.usable else f"Scan {match.result.status}")
        else:
            score = float(detections.scores[hit])
            yield Location(
                source, box, detections.boxes[hit], score, "" if score >= threshold else "Below the threshold"
            )


def _false_positives(match: Match) -> list[Location]:
    detections = match.result.findings[match.outcomes == Outcome.FALSE_POSITIVE]
    worst = np.argsort(-detections.scores, kind="stable")[:GALLERY]
    return [
        Location(match.case.source, detection=detections.boxes[i], score=float(detections.scores[i])) for i in worst
    ]


def _warning_kinds(result: Result) -> list[str]:
    """Short names for a scan's warnings. Those read back from a result file have no kind of their own."""
    kinds = dict.fromkeys(event.kind for event in result.warning_events)
    return ["Warning" if kind == "reported" else f"Warning: {kind.replace('_', ' ')}" for kind in kinds]


def _severity(result: Result) -> int:
    return ("failed", "degenerate", "recovered", "ok").index(result.status)


def _round_robin(locations_by_scan: Sequence[Sequence[Location]]) -> Iterator[Location]:
    """Each scan's first location, then each scan's second, and so on, so that one scan cannot take all pictures."""
    return (location for turn in zip_longest(*locations_by_scan) for location in turn if location)


def _write(output_dir: Path, page: str, **content: Any) -> None:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(counted=counted, base64=lambda data: base64.b64encode(data).decode())
    environment.globals.update(PIXELS=PIXELS, WINDOW_HU=WINDOW_HU)
    write_text(output_dir / "report.html", environment.get_template(f"{page}.html").render(content))

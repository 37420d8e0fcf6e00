"""report.html: what each kind of page shows, and in which order. The templates lay it out."""

import base64
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from lungdet.files import write_text
from lungdet.output.report.pictures import PIXELS, WINDOW_HU, Reader, Spot, take_pictures
from lungdet.records import Case, Event, Result
from lungdet.scoring.evaluation import Evaluation
from lungdet.scoring.matching import Match, Outcome
from lungdet.scoring.wording import counted

GALLERY = 12  # hits, misses and false positives shown of each
FINDINGS_A_PAGE = 5000  # shared among the scans, so that a large cohort's page still opens at once
FINDINGS_A_SCAN = 20


def write_evaluation_report(
    output_dir: Path,
    evaluation: Evaluation,
    results: Sequence[Result],
    provenance: Mapping[str, Any],
    read: Reader | None,
) -> None:
    from lungdet.output.report import charts  # matplotlib is slow to import, and detection does without it

    point = evaluation.metrics["operating_point"]
    threshold = point["threshold"] if point else -np.inf
    hits: list[Spot] = []
    misses: list[Spot] = []
    for match in evaluation.matches:
        for spot in _nodules(match, threshold):
            (misses if spot.note else hits).append(spot)
    hits.sort(key=lambda spot: -(spot.score or 0))
    misses.sort(key=lambda spot: (spot.score is not None, -spot.box[3:].mean()))
    false = [spot for match in evaluation.matches for spot in _false_positives(match)]
    galleries = {
        "misses": misses[:GALLERY],
        "false": sorted(false, key=lambda spot: -(spot.score or 0))[:GALLERY],
        "hits": [hits[i] for i in np.linspace(0, len(hits) - 1, min(GALLERY, len(hits))).round().astype(int)],
    }
    listed = {match.case.source.scan_id for match in evaluation.matches}
    _write(
        output_dir,
        "evaluation",
        provenance=provenance,
        m=evaluation.metrics,
        chart=charts.svg(charts.froc(evaluation)),
        galleries=galleries,
        totals={"hits": len(hits), "misses": len(misses), "false": evaluation.metrics["false_positives"]},
        pictures=take_pictures([spot for spots in galleries.values() for spot in spots], read),
        eventful=sorted((r for r in results if r.events and r.source.scan_id in listed), key=_severity),
    )


def write_detection_report(
    output_dir: Path,
    results: Sequence[Result],
    provenance: Mapping[str, Any],
    read: Reader | None,
    threshold: float | None,
) -> None:
    cut = -np.inf if threshold is None else threshold
    limit = int(np.clip(FINDINGS_A_PAGE // max(1, len(results)), 3, FINDINGS_A_SCAN))
    scans: list[dict[str, Any]] = []
    for result in sorted(results, key=lambda r: (min(_severity(r), 2), -r.findings.scores.max(initial=-np.inf))):
        above = int((result.findings.scores >= cut).sum())
        shown = result.findings[: min(max(above, 1), limit)]  # where nothing reaches the threshold, the nearest miss
        spots = [
            Spot(result.source, mark=box, score=score, note="" if score >= cut else "Below the threshold")
            for box, score in zip(shown.boxes, shown.scores.tolist(), strict=True)
        ]
        scans.append({"result": result, "above": above, "spots": spots})
    _write(
        output_dir,
        "detection",
        provenance=provenance,
        threshold=threshold,
        scans=scans,
        statuses=Counter(result.status for result in results),
        pictures=take_pictures(_in_turns([scan["spots"] for scan in scans]), read),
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
    output_dir: Path, cases: Sequence[Case], problems: Mapping[str, Sequence[Event]], read: Reader | None
) -> None:
    by_id = {case.source.scan_id: case for case in cases}
    scans: list[dict[str, Any]] = []
    for scan_id in dict.fromkeys([*by_id, *filter(None, problems)]):  # a scan that was not found has only problems
        case, events = by_id.get(scan_id), problems.get(scan_id, ())
        spots = [Spot(case.source, nodule=box) for box in case.nodules.boxes] if case else []
        scans.append({"scan_id": scan_id, "case": case, "events": events, "spots": spots})
    scans.sort(key=lambda scan: (all(event.status == "ok" for event in scan["events"]), not scan["events"]))
    _write(
        output_dir,
        "labels",
        provenance={},
        cases=cases,
        scans=scans,
        general=problems.get("", ()),
        diameters=sorted(size for case in cases for size in case.nodules.diameters.tolist()),
        pictures=take_pictures(_in_turns([scan["spots"] for scan in scans]), read),
    )


def _nodules(match: Match, threshold: float) -> Iterator[Spot]:
    """A nodule that counts as missed has a note."""
    source, marks = match.case.source, match.result.findings
    for box, hit in zip(match.case.nodules.boxes, match.hits, strict=True):
        if hit < 0:
            yield Spot(source, box, note="No mark" if match.usable else f"Scan {match.result.status}")
        else:
            score = float(marks.scores[hit])
            yield Spot(source, box, marks.boxes[hit], score, "" if score >= threshold else "Below the threshold")


def _false_positives(match: Match) -> list[Spot]:
    marks = match.result.findings[match.outcomes == Outcome.FALSE_POSITIVE]
    worst = np.argsort(-marks.scores, kind="stable")[:GALLERY]
    return [Spot(match.case.source, mark=marks.boxes[i], score=float(marks.scores[i])) for i in worst]


def _severity(result: Result) -> int:
    return ("failed", "degenerate", "recovered", "ok").index(result.status)


def _in_turns(spots_by_scan: Sequence[Sequence[Spot]]) -> Iterator[Spot]:
    """Every scan's first spot, then every second one, so that no scan uses up the pictures."""
    return (spot for turn in zip_longest(*spots_by_scan) for spot in turn if spot)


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

"""Everything that metrics.json says about a set of results. docs/evaluation.md defines each field."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, get_args

import numpy as np
from numpy.typing import ArrayLike

from lungdet.errors import LungdetError
from lungdet.records import Case, Result, Status, patient_groups
from lungdet.scoring import wording
from lungdet.scoring.bootstrap import Bootstrap, Estimate
from lungdet.scoring.coco import KEYS, coco_by_class
from lungdet.scoring.froc import RATES, Froc
from lungdet.scoring.matching import Match, Outcome, diameters, match

FORMAT_VERSION = 1
CURVE_RATES = 2.0 ** (np.arange(-120, 121) / 40)  # where the curve is drawn; every 40th is one of RATES
SIZE_EDGES_MM = (0.0, 6.0, 8.0, 15.0, np.inf)


@dataclass(frozen=True, eq=False)
class Evaluation:
    metrics: dict[str, Any]  # JSON-ready
    matches: list[Match]  # one for each listed scan
    curve: Estimate  # the sensitivity at CURVE_RATES
    compared_curve: np.ndarray | None  # the same for the second set of results


def evaluate(
    results: Sequence[Result],
    cases: Sequence[Case],
    *,
    seed: int = 0,
    resamples: int = 1000,
    threshold: float | None = None,
    trained_on: Collection[str] | None = None,
    compare: Sequence[Result] | None = None,
) -> Evaluation:
    """Score `results` on the scans that `cases` list.

    `threshold` is the operating threshold, `trained_on` holds the patient hashes of the training scans, and `compare`
    is a second set of results for a paired difference. With `resamples=0` there are no intervals.
    """
    matches = _match_all(results, cases)
    groups = patient_groups([case.source for case in cases])
    bootstrap = Bootstrap(groups, seed, resamples)
    froc = Froc(matches)
    undefined = _why_no_curve(matches)

    def curve_and_cpm(weights: np.ndarray) -> np.ndarray:
        curve = np.full(len(CURVE_RATES), np.nan) if undefined else froc.sensitivity(CURVE_RATES, weights)
        return np.append(curve, curve[::40].mean())

    both = bootstrap.estimate(curve_and_cpm)
    curve, cpm = Estimate(both.value[:-1], both.interval[:-1]), Estimate(both.value[-1], both.interval[-1])
    found = sum(int((m.hits >= 0).sum()) for m in matches)
    nodules = sum(len(case.nodules) for case in cases)
    outcomes = np.bincount(np.concatenate([m.outcomes for m in matches]), minlength=len(Outcome))
    seen = {part for patient in trained_on or () for part in patient.split("+")}
    leaked = [case.source for case in cases if not seen.isdisjoint(case.source.identities)]
    metrics = {
        "format_version": FORMAT_VERSION,
        **_field("cpm", cpm),
        "rates": list(RATES),
        "sensitivity": _plain(curve.value[::40]),
        "sensitivity_ci": [_interval(bounds) for bounds in curve.interval[::40]],
        "thresholds": _plain(froc.thresholds),
        "scans": len(cases),
        "patients": len(set(groups)),
        "statuses": _statuses(matches),
        "nodules": nodules,
        "found": found,
        "missed": nodules - found,
        "false_positives": int(outcomes[Outcome.FALSE_POSITIVE]),
        "marks": {outcome.name.lower(): int(outcomes[outcome]) for outcome in Outcome},
        "leakage": {"patients": len(set(patient_groups(leaked))), "scans": [s.scan_id for s in leaked]}
        if trained_on is not None
        else None,
        "operating_point": None if threshold is None else _operating_point(matches, threshold, bootstrap),
        "by_size": _by_size(matches, froc, threshold, bootstrap),
        **_errors(matches),
        **_coco(matches),
        "comparison": None,
        "unmatched": _unmatched(results, cases),
        "bootstrap": {"seed": seed, "resamples": resamples},
    }
    compared_curve = None
    if compare is not None:
        metrics["comparison"], compared_curve = _comparison(None if undefined else froc, compare, cases, bootstrap)
    metrics["undefined"] = wording.reasons(metrics, undefined)
    metrics["warnings"] = wording.warnings(metrics, matches)
    return Evaluation(metrics, matches, curve, compared_curve)


def summary(evaluation: Evaluation) -> str:
    """A few lines for the log: the CPM, and whatever it should not be quoted without."""
    return wording.summary(evaluation.metrics)


def _match_all(results: Sequence[Result], cases: Sequence[Case]) -> list[Match]:
    if not cases:
        raise LungdetError("There is no scan to score. List at least one.")
    if twice := [name for name, count in Counter(case.source.scan_id for case in cases).items() if count > 1]:
        raise LungdetError(f"Scans are listed more than once: {wording.named(twice)}. Give each its own name.")
    by_id = {result.source.scan_id: result for result in results}
    return [match(case, by_id.get(case.source.scan_id) or Result(case.source)) for case in cases]


def _why_no_curve(matches: Sequence[Match]) -> str | None:
    if not any(len(m.case.nodules) for m in matches):
        return "the listed scans have no nodules"
    if not any(len(m.result.findings) for m in matches):
        return "the listed scans have no marks"
    return None


def _statuses(matches: Sequence[Match]) -> dict[str, int]:
    counts = Counter(m.result.status for m in matches)
    return {status: counts[status] for status in get_args(Status)}


def _unmatched(results: Sequence[Result], cases: Sequence[Case]) -> dict[str, list[str]]:
    predicted, listed = {result.source.scan_id for result in results}, {case.source.scan_id for case in cases}
    return {"not_listed": sorted(predicted - listed), "not_predicted": sorted(listed - predicted)}


def _operating_point(matches: Sequence[Match], threshold: float, bootstrap: Bootstrap) -> dict[str, Any]:
    nodules = [len(m.hits) for m in matches]
    found = [int((m.nodule_scores >= threshold).sum()) for m in matches]
    false = [int((m.false_scores >= threshold).sum()) for m in matches]
    # A scan that could not be read has no marks either, and must not pass for a correct all-clear.
    cleared = [m.usable and not len(m.hits) and not count for m, count in zip(matches, false, strict=True)]
    return {
        "threshold": float(threshold),
        "found": sum(found),
        "false_positives": sum(false),
        "scans_with_nodules": sum(n > 0 for n in nodules),
        **_field("sensitivity", bootstrap.ratio(found, nodules)),
        **_field("false_positives_per_scan", bootstrap.ratio(false, [1] * len(matches))),
        **_field("scan_sensitivity", bootstrap.ratio([n > 0 for n in found], [n > 0 for n in nodules])),
        **_field("scan_specificity", bootstrap.ratio(cleared, [n == 0 for n in nodules])),
    }


def _by_size(
    matches: Sequence[Match], froc: Froc, threshold: float | None, bootstrap: Bootstrap
) -> list[dict[str, Any]]:
    sizes = [diameters(m.case.nodules) for m in matches]
    rows = []
    for low, high in pairwise(SIZE_EDGES_MM):
        among = [(low <= size) & (size < high) for size in sizes]
        scores = [m.nodule_scores[chosen] for m, chosen in zip(matches, among, strict=True)]
        nodules, found = [len(s) for s in scores], [int(np.isfinite(s).sum()) for s in scores]
        rows.append(
            {
                "from_mm": low,
                "below_mm": _plain(high),
                "nodules": sum(nodules),
                "found": sum(found),
                "found_at_threshold": None if threshold is None else sum(int((s >= threshold).sum()) for s in scores),
                **_field("sensitivity", bootstrap.ratio(found, nodules)),
                "sensitivity_at_rates": _plain(froc.sensitivity(RATES, np.ones(len(matches)), np.concatenate(among))),
            }
        )
    return rows


def _errors(matches: Sequence[Match]) -> dict[str, Any]:
    """How far each found nodule's best mark is from it, in place and in size."""
    pairs = [(m.result.findings[m.hits[m.hits >= 0]], m.case.nodules[m.hits >= 0]) for m in matches]
    distances = np.concatenate([np.linalg.norm(marks.centres - found.centres, axis=1) for marks, found in pairs])
    excess = np.concatenate([(marks.diameters - diameters(found))[marks.diameters > 0] for marks, found in pairs])

    def spread(errors: np.ndarray) -> dict[str, float] | None:
        if not len(errors):
            return None
        median, p95 = np.percentile(abs(errors), [50, 95]).tolist()
        return {"mean": float(errors.mean()), "median_absolute": median, "p95_absolute": p95}

    return {"centre_error_mm": spread(distances), "diameter_error_mm": spread(excess)}


def _coco(matches: Sequence[Match]) -> dict[str, Any]:
    sizes = np.concatenate([m.result.findings.diameters for m in matches])
    by_class = {} if len(sizes) and not sizes.any() else coco_by_class(matches)
    mean = np.mean(list(by_class.values()), axis=0) if by_class else np.full(len(KEYS), np.nan)
    return {
        "coco": dict(zip(KEYS, _plain(mean), strict=True)),
        "coco_by_class": {str(label): dict(zip(KEYS, _plain(row), strict=True)) for label, row in by_class.items()},
    }


def _comparison(
    first: Froc | None, results: Sequence[Result], cases: Sequence[Case], bootstrap: Bootstrap
) -> tuple[dict[str, Any], np.ndarray | None]:
    matches = _match_all(results, cases)
    second = None if _why_no_curve(matches) else Froc(matches)

    def cpm(froc: Froc | None, weights: np.ndarray) -> Any:
        return froc.sensitivity(RATES, weights).mean() if froc else np.nan

    fields = {
        **_field("cpm", bootstrap.estimate(lambda weights: cpm(second, weights))),
        **_field("difference", bootstrap.estimate(lambda weights: cpm(first, weights) - cpm(second, weights))),
        "statuses": _statuses(matches),
        "unmatched": _unmatched(results, cases),
    }
    return fields, second.sensitivity(CURVE_RATES, np.ones(len(cases))) if second else None


def _field(name: str, estimate: Estimate) -> dict[str, Any]:
    return {name: _plain(estimate.value), f"{name}_ci": _interval(estimate.interval)}


def _interval(bounds: np.ndarray) -> list[float] | None:
    return bounds.tolist() if np.isfinite(bounds).all() else None


def _plain(values: ArrayLike) -> Any:
    """Python numbers, with None for what is not finite."""
    return np.where(np.isfinite(values), np.asarray(values, object), np.array(None)).tolist()

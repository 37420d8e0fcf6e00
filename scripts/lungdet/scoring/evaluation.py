"""Computes the content of metrics.json for a set of results. docs/evaluation.md defines each field."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, get_args

import numpy as np

from lungdet.errors import LungdetError
from lungdet.labels.leakage import has_foreign_secret, seen_in
from lungdet.phrases import named
from lungdet.records import Case, Result, Source, Status, patient_groups
from lungdet.scoring import wording
from lungdet.scoring.agreement import OutlinePair, outline_agreement
from lungdet.scoring.bootstrap import Bootstrap, Estimate, to_json
from lungdet.scoring.coco import KEYS, coco_by_class
from lungdet.scoring.froc import RATES, Froc
from lungdet.scoring.matching import Match, Outcome, diameters, match
from lungdet.scoring.shares import crop_shares, crop_warnings, exclude_uncounted, shares_of

FORMAT_VERSION = 1
CURVE_RATES = 2.0 ** (np.arange(-120, 121) / 40)  # where the curve is drawn; every 40th is one of RATES
SIZE_EDGES_MM = (0.0, 6.0, 8.0, 15.0, np.inf)


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The metrics, and what the report needs to draw them."""

    metrics: dict[str, Any]  # JSON-ready
    matches: list[Match]  # one for each listed scan
    curve: Estimate  # the sensitivity at CURVE_RATES
    compared_curve: np.ndarray | None  # the same for the second set of results
    shared_curve: np.ndarray | None  # the first set on the scans of the comparison, if those are fewer
    outlines: list[OutlinePair] = field(default_factory=list)  # the nodules whose outlines were compared


@dataclass(frozen=True, eq=False)
class _Comparison:
    fields: dict[str, Any] | None = None
    first_curve: np.ndarray | None = None
    second_curve: np.ndarray | None = None
    why_undefined: str | None = None


def evaluate(
    results: Sequence[Result],
    cases: Sequence[Case],
    *,
    seed: int = 0,
    resamples: int = 1000,
    threshold: float | None = None,
    trained_on: Collection[str] | None = None,
    compare: Sequence[Result] | None = None,
    measurement_trained_on: Collection[str] | None = None,
    scan_shares: np.ndarray | None = None,
) -> Evaluation:
    """Score `results` on the scans that `cases` list.

    `threshold` is the operating threshold, and `trained_on` holds the `traces` of the training scans, as
    `measurement_trained_on` does for the measurement weights. `compare` is a second set of results, for a paired
    difference on the scans that both sets cover. With `resamples=0` there are no intervals.

    `scan_shares` is how much of a scan each case counts as in the false-positive rate; see `shares_of`.
    """
    matches = _match_all(results, cases)
    shares = shares_of(matches, scan_shares)
    exclude_uncounted(matches, shares)
    groups = patient_groups([case.source for case in cases])
    bootstrap = Bootstrap(groups, seed, resamples)
    froc = Froc(matches, shares)
    undefined = _why_no_curve(matches)

    def curve_and_cpm(weights: np.ndarray) -> np.ndarray:
        if undefined:
            return np.full(len(CURVE_RATES) + 1, np.nan)
        curve = froc.sensitivity(CURVE_RATES, weights)
        return np.append(curve, curve[::40].mean())

    both = bootstrap.estimate(curve_and_cpm)
    curve, cpm = Estimate(both.value[:-1], both.interval[:-1]), Estimate(both.value[-1], both.interval[-1])
    found = sum(int((m.hits >= 0).sum()) for m in matches)
    nodules = sum(len(case.nodules) for case in cases)
    outcomes = np.bincount(np.concatenate([m.outcomes for m in matches]), minlength=len(Outcome))
    outlined = [case.source for case in cases if any(outline is not None for outline in case.outlines)]
    outline_leakage = _leakage(outlined, measurement_trained_on)
    leaked_ids = set(outline_leakage["scans"]) if outline_leakage else set()
    outlines, pairs = outline_agreement(matches, bootstrap, leaked_ids)
    if outlines:
        outlines["leakage"] = outline_leakage
    comparison = _Comparison() if compare is None else _comparison(results, compare, cases, seed, resamples)
    metrics = {
        "format_version": FORMAT_VERSION,
        **cpm.fields("cpm"),
        "rates": list(RATES),
        **Estimate(curve.value[::40], curve.interval[::40]).fields("sensitivity"),
        "thresholds": to_json(froc.thresholds),
        "scans": len(cases),
        "patients": len(set(groups)),
        "statuses": _statuses(matches),
        "nodules": nodules,
        "found": found,
        "missed": nodules - found,
        "false_positives": int(outcomes[Outcome.FALSE_POSITIVE]),
        "marks": {outcome.name.lower(): int(outcomes[outcome]) for outcome in Outcome},
        "leakage": _leakage([case.source for case in cases], trained_on),
        "operating_point": None if threshold is None else _operating_point(matches, threshold, bootstrap, shares),
        "by_size": _by_size(matches, froc, threshold, bootstrap),
        **_errors(matches, threshold),
        **_coco(matches),
        "comparison": comparison.fields,
        "unmatched": _unmatched(results, cases),
        "bootstrap": {"seed": seed, "resamples": resamples},
        "scans_with_warnings": sum(m.usable and bool(m.result.warnings) for m in matches),
        "outlines": outlines,
    }
    unmeasured = all((m.case.nodules.diameters[m.hits >= 0] < 0).all() for m in matches)
    positive_patients = len({group for group, case in zip(groups, cases, strict=True) if len(case.nodules)})
    metrics["undefined"] = wording.reasons(metrics, undefined, comparison.why_undefined, unmeasured)
    metrics["warnings"] = wording.warnings(metrics, matches, positive_patients)
    if scan_shares is None:
        metrics["warnings"] += crop_warnings(matches)
    if has_foreign_secret(trained_on or ()):
        metrics["warnings"].append(
            "The weights were trained in another account, so leakage is noticed only for the very scans that they were "
            "trained on, and not for other scans of those patients."
        )
    return Evaluation(metrics, matches, curve, comparison.second_curve, comparison.first_curve, pairs)


def summary(evaluation: Evaluation) -> str:
    """A few lines for the log: the CPM, its warnings, and the main other metrics."""
    return wording.summary(evaluation.metrics)


def _match_all(results: Sequence[Result], cases: Sequence[Case]) -> list[Match]:
    if not cases:
        raise LungdetError("There is no scan to score. List at least one.")
    if twice := [name for name, count in Counter(case.source.scan_id for case in cases).items() if count > 1]:
        raise LungdetError(f"Scans are listed more than once: {named(twice)}. Give each its own name.")
    if twice := [name for name, count in Counter(result.source.scan_id for result in results).items() if count > 1]:
        raise LungdetError(f"Scans have more than one result: {named(twice)}. Keep one result for each.")
    by_id = {result.source.scan_id: result for result in results}
    return [match(case, by_id.get(case.source.scan_id) or Result(case.source)) for case in cases]


def _leakage(sources: Sequence[Source], trained_on: Collection[str] | None) -> dict[str, Any] | None:
    if trained_on is None:
        return None
    leaked = seen_in(trained_on, sources)
    return {"patients": len(set(patient_groups(leaked))), "scans": [source.scan_id for source in leaked]}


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


def _operating_point(
    matches: Sequence[Match], threshold: float, bootstrap: Bootstrap, shares: np.ndarray
) -> dict[str, Any]:
    nodules = [len(m.hits) for m in matches]
    found = [int((m.nodule_scores >= threshold).sum()) for m in matches]
    false = [int((m.false_scores >= threshold).sum()) for m in matches]
    true_negatives = [_is_true_negative(m, threshold) for m in matches]
    return {
        "threshold": float(threshold),
        "found": sum(found),
        "false_positives": sum(false),
        "scans_with_nodules": sum(n > 0 for n in nodules),
        **bootstrap.ratio(found, nodules).fields("sensitivity"),
        **bootstrap.ratio(false, shares.tolist()).fields("false_positives_per_scan"),
        **bootstrap.ratio([n > 0 for n in found], [n > 0 for n in nodules]).fields("scan_sensitivity"),
        **bootstrap.ratio(true_negatives, [n == 0 for n in nodules]).fields("scan_specificity"),
    }


def _is_true_negative(m: Match, threshold: float) -> bool:
    """An unusable scan is never one, nor is a scan whose findings were dropped because there were too many."""
    findings = m.outcomes[m.result.findings.scores >= threshold]
    return m.usable and not len(m.hits) and bool((findings == Outcome.EXCLUDED).all())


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
                "below_mm": to_json(high),
                "nodules": sum(nodules),
                "found": sum(found),
                "found_at_threshold": None if threshold is None else sum(int((s >= threshold).sum()) for s in scores),
                **bootstrap.ratio(found, nodules).fields("sensitivity"),
                "sensitivity_at_rates": to_json(froc.sensitivity(RATES, np.ones(len(matches)), np.concatenate(among))),
            }
        )
    return rows


def _errors(matches: Sequence[Match], threshold: float | None) -> dict[str, Any]:
    """The centre and diameter errors of the detection that fits each found nodule. Unknown sizes are left out."""
    distances, excesses = [], []
    for m in matches:
        found = m.hits >= 0
        hits, nodules = m.result.findings[m.fitting(threshold)[found]], m.case.nodules[found]
        distances.append(np.linalg.norm(hits.centres - nodules.centres, axis=1))
        both_sized = (hits.diameters > 0) & (nodules.diameters > 0)
        excesses.append((hits.diameters - nodules.diameters)[both_sized])

    def spread(errors: np.ndarray) -> dict[str, float] | None:
        if not len(errors):
            return None
        median, p95 = np.percentile(abs(errors), [50, 95]).tolist()
        return {"mean": float(errors.mean()), "median_absolute": median, "p95_absolute": p95}

    return {"centre_error_mm": spread(np.concatenate(distances)), "diameter_error_mm": spread(np.concatenate(excesses))}


def _coco(matches: Sequence[Match]) -> dict[str, Any]:
    sizes = np.concatenate([m.result.findings.diameters for m in matches])
    only_points = len(sizes) > 0 and not sizes.any()
    by_class = {} if only_points else coco_by_class(matches)
    mean = np.mean(list(by_class.values()), axis=0) if by_class else np.full(len(KEYS), np.nan)
    return {
        "coco": dict(zip(KEYS, to_json(mean), strict=True)),
        "coco_by_class": {str(label): dict(zip(KEYS, to_json(row), strict=True)) for label, row in by_class.items()},
    }


def _comparison(
    first: Sequence[Result], second: Sequence[Result], cases: Sequence[Case], seed: int, resamples: int
) -> _Comparison:
    """A paired comparison. If the sets mention different scans, only those in both count: a tool may not have run."""
    in_first, in_second = ({result.source.scan_id for result in results} for results in (first, second))
    listed = {case.source.scan_id for case in cases}
    left_out: set[str] = set()
    if in_first & listed != in_second & listed:
        left_out = listed - (in_first & in_second)
    shared = [case for case in cases if case.source.scan_id not in left_out]
    if not shared and in_first and in_second:
        raise LungdetError(
            "The two sets of predictions have no scan in common, so they cannot be compared. "
            "Run both tools on the same scans, and use the same scan ids in both."
        )
    if not shared:  # a set without any row: its CPM, and so the difference, is undefined
        shared, left_out = list(cases), set()
    matches = [_match_all(results, shared) for results in (first, second)]
    reasons = [_why_no_curve(one_set) for one_set in matches]
    crops = crop_shares(*matches)  # another tool does not say which scans are crops
    frocs = []
    for why, one in zip(reasons, matches, strict=True):
        shares = shares_of(one, crops)
        exclude_uncounted(one, shares)
        frocs.append(None if why else Froc(one, shares))
    first_froc, second_froc = frocs
    bootstrap = Bootstrap(patient_groups([case.source for case in shared]), seed, resamples)

    def cpm(froc: Froc | None, weights: np.ndarray) -> Any:
        return froc.sensitivity(RATES, weights).mean() if froc else np.nan

    def curve(froc: Froc | None) -> np.ndarray | None:
        return froc.sensitivity(CURVE_RATES, np.ones(len(shared))) if froc else None

    difference = bootstrap.estimate(lambda weights: cpm(first_froc, weights) - cpm(second_froc, weights))
    fields = {
        **bootstrap.estimate(lambda weights: cpm(second_froc, weights)).fields("cpm"),
        **difference.fields("difference"),
        "statuses": _statuses(matches[1]),
        "unmatched": _unmatched(second, cases),
        "scans": len(shared),
        "nodules": sum(len(case.nodules) for case in shared),
        "left_out": [case.source.scan_id for case in cases if case.source.scan_id in left_out],
        **bootstrap.estimate(lambda weights: cpm(first_froc, weights)).fields("first_cpm"),
    }
    why_undefined, first_curve = reasons[0], None
    if left_out:
        first_curve = curve(first_froc)
        if why_undefined:
            why_undefined = why_undefined.replace("listed", "shared")
    if reasons[1] and not why_undefined:
        why_undefined = "the second set is empty"
    return _Comparison(fields, first_curve, curve(second_froc), why_undefined)

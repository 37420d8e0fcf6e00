"""The figures of an evaluation in words: its summary, its warnings, and why something is undefined."""

from collections.abc import Mapping, Sequence
from typing import Any

from lungdet.scoring.matching import MAX_MARKS, Match, Outcome

FEW_NODULES = 30  # below this, one nodule moves a sensitivity by more than three points


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def named(names: Sequence[str], limit: int = 5) -> str:
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(f"'{name}'" for name in names[:limit]) + rest


def summary(m: Mapping[str, Any]) -> str:
    statuses = status_counts(m["statuses"])
    cpm = f"undefined ({m['undefined']['cpm']})" if m["cpm"] is None else with_interval(m, "cpm")
    lines = [f"CPM {cpm} on {counted(m['scans'], 'scan')} ({statuses}) with {counted(m['nodules'], 'nodule')}"]
    if m["cpm"] is not None:
        values = " ".join(f"{value:.3f}" for value in m["sensitivity"])
        lines.append(f"Sensitivity at 1/8 to 8 false positives a scan: {values}")
        lines.append(f"At any score: {m['found']} found, {m['missed']} missed, {m['false_positives']} false positives")
    if point := m["operating_point"]:
        lines.append(
            f"At the threshold {point['threshold']:.3g}: sensitivity {with_interval(point, 'sensitivity')}, "
            f"{with_interval(point, 'false_positives_per_scan')} false positives a scan"
        )
    if other := m["comparison"]:
        lines.append(
            f"The second set has CPM {with_interval(other, 'cpm')} ({status_counts(other['statuses'])}); "
            f"first minus second: {with_interval(other, 'difference')}"
        )
    return "\n".join([lines[0], *(f"Warning: {warning}" for warning in m["warnings"]), *lines[1:]])


def reasons(m: Mapping[str, Any], no_curve: str | None) -> dict[str, str]:
    """For each null in the metrics, why it is null."""
    no_interval = "no resamples were drawn" if not m["bootstrap"]["resamples"] else "there is only one scan or patient"
    point = m["operating_point"] or {}
    no_hits = "no nodule was found"
    no_sizes = "the predictions give no sizes"
    candidates = {
        "cpm": (m["cpm"], no_curve),
        "sensitivity": (m["cpm"], no_curve),
        "cpm_ci": (m["cpm_ci"], no_curve or no_interval),
        "thresholds": (m["thresholds"][0], "no score keeps the false positives within the rate"),
        "leakage": (m["leakage"], "the training patients are not known"),
        "operating_point": (m["operating_point"], "there is no operating threshold"),
        "operating_point.sensitivity": (point.get("sensitivity", 0), no_curve),
        "operating_point.scan_sensitivity": (point.get("scan_sensitivity", 0), no_curve),
        "operating_point.scan_specificity": (point.get("scan_specificity", 0), "every listed scan has a nodule"),
        "centre_error_mm": (m["centre_error_mm"], no_hits),
        "diameter_error_mm": (m["diameter_error_mm"], no_sizes if m["found"] else no_hits),
        "coco": (m["coco_by_class"] or None, no_sizes if m["nodules"] else no_curve),
        "comparison.difference": ((m["comparison"] or {}).get("difference", 0), no_curve or "the second set is empty"),
    }
    return {name: str(reason) for name, (value, reason) in candidates.items() if value is None}


def warnings(m: Mapping[str, Any], matches: Sequence[Match]) -> list[str]:
    found = []
    if m["leakage"] and m["leakage"]["scans"]:
        found.append(
            f"Leakage: the weights were trained on {m['leakage']['patients']:,} of these "
            f"{counted(m['patients'], 'patient')}, which flatters the figures: {named(m['leakage']['scans'])}."
        )
    if broken := [match.case.source.scan_id for match in matches if not match.usable]:
        found.append(f"The nodules of degenerate and failed scans count as missed: {named(broken)}.")
    found += _unmatched(m["unmatched"], "predictions")
    if m["comparison"]:
        found += _unmatched(m["comparison"]["unmatched"], "predictions of the second set")
    if emptied := [x.case.source.scan_id for x in matches if set(x.outcomes) == {Outcome.OVER_LIMIT}]:
        found.append(f"Over {MAX_MARKS} marks share the best score, so none of them counts, in {named(emptied)}.")
    if 0 < m["nodules"] < FEW_NODULES:
        found.append(f"Only {counted(m['nodules'], 'nodule')}: the figures are rough, and so are their intervals.")
    return found


def _unmatched(ids: Mapping[str, Sequence[str]], what: str) -> list[str]:
    found = []
    if extra := ids["not_listed"]:
        found.append(f"The {what} for {counted(len(extra), 'unlisted scan')} are left out: {named(extra)}.")
    if absent := ids["not_predicted"]:
        found.append(
            f"The {what} do not mention {counted(len(absent), 'listed scan')}, scored as having no marks: "
            f"{named(absent)}."
        )
    return found


def status_counts(statuses: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in statuses.items())


def with_interval(fields: Mapping[str, Any], name: str) -> str:
    value, interval = fields[name], fields[f"{name}_ci"]
    if value is None:
        return "undefined"
    has_width = interval and interval[0] < interval[1]  # one without would claim certainty
    return f"{value:.3f}" + (f" (95% CI {interval[0]:.3f} to {interval[1]:.3f})" if has_width else "")

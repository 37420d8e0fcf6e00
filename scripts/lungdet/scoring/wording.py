"""The text of an evaluation: its summary, its warnings, and the reasons for undefined metrics.

Warnings and reasons are values in metrics.json. Like its field names, they use LUNA16's word "mark" for a detection.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from lungdet.phrases import counted, named, score_text
from lungdet.scoring.matching import MAX_DETECTIONS, UNMEASURED_DIAMETER_MM, Match, Outcome

FEW_NODULES = 30  # below this, one nodule moves a sensitivity by more than three points
FEW_PATIENTS = 10  # with nodules; below this, a bootstrap interval is much too narrow


def summary(m: Mapping[str, Any]) -> str:
    """The CPM, its warnings, then the other main figures. `m` is the content of metrics.json."""
    statuses = status_counts(m["statuses"])
    cpm = f"undefined ({m['undefined']['cpm']})" if m["cpm"] is None else with_interval(m, "cpm")
    lines = [f"CPM {cpm} on {counted(m['scans'], 'scan')} ({statuses}) with {counted(m['nodules'], 'nodule')}"]
    if m["cpm"] is not None:
        values = " ".join(f"{value:.3f}" for value in m["sensitivity"])
        lines.append(f"Sensitivity at 1/8 to 8 false positives per scan: {values}")
        lines.append(f"At any score: {m['found']} found, {m['missed']} missed, {m['false_positives']} false positives")
    if point := m["operating_point"]:
        lines.append(
            f"At the threshold {score_text(point['threshold'])}: sensitivity {with_interval(point, 'sensitivity')}, "
            f"{with_interval(point, 'false_positives_per_scan')} false positives per scan"
        )
    outlines = m["outlines"]
    if outlines and outlines["compared"]:
        lines.append(
            f"Outlines of {counted(outlines['compared'], 'nodule')}: Dice {with_interval(outlines, 'dice')}, "
            f"median volume error {outlines['median_volume_error_percent']:.1f}%"
        )
    if other := m["comparison"]:
        if other["left_out"]:
            shared = counted(other["scans"], "scan")
            lines.append(f"On the {shared} in both sets, the first set has CPM {with_interval(other, 'first_cpm')}")
        lines.append(
            f"The second set has CPM {with_interval(other, 'cpm')} ({status_counts(other['statuses'])}); "
            f"first minus second: {with_interval(other, 'difference')}"
        )
    return "\n".join([lines[0], *(f"Warning: {warning}" for warning in m["warnings"]), *lines[1:]])


def reasons(m: Mapping[str, Any], no_curve: str | None, no_difference: str | None, unmeasured: bool) -> dict[str, str]:
    """For each null in the metrics, why it is null. `unmeasured` is whether no found nodule has a measured size."""
    no_interval = "there is only one scan or patient" if m["bootstrap"]["resamples"] else "no resamples were drawn"
    point = m["operating_point"] or {}
    outlines = m["outlines"] or {}
    limits = outlines.get("volume_difference_mm3", {}).get("limits_of_agreement", 0)
    no_hits = "no nodule was found"
    no_sizes = "the predictions give no sizes"
    no_diameters = "the nodules that were found have no measured size" if unmeasured else no_sizes
    # Each field's value, and its reason if that is None. A field of an absent section gets 0, and so no reason.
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
        "diameter_error_mm": (m["diameter_error_mm"], no_diameters if m["found"] else no_hits),
        "coco": (m["coco_by_class"] or None, no_sizes if m["nodules"] else no_curve),
        "comparison.difference": ((m["comparison"] or {}).get("difference", 0), no_difference),
        "outlines": (m["outlines"], "the reference has no outlines, or no finding has a measurement"),
        "outlines.dice": (outlines.get("dice", 0), "no nodule has both a reference outline and an outlined finding"),
        "outlines.limits_of_agreement": (limits, "fewer than two outlines were compared"),
        "outlines.leakage": (outlines.get("leakage", 0), "the measurement's training patients are not known"),
    }
    return {name: str(reason) for name, (value, reason) in candidates.items() if value is None}


def warnings(m: Mapping[str, Any], matches: Sequence[Match], positive_patients: int) -> list[str]:
    """What must be read together with the metrics. `positive_patients` is the number of patients with a nodule."""
    messages = []
    if m["leakage"] and m["leakage"]["scans"]:
        messages.append(
            f"Leakage: the weights were trained on {m['leakage']['patients']:,} of these "
            f"{counted(m['patients'], 'patient')}, which flatters the figures: {named(m['leakage']['scans'])}."
        )
    leakage = (m["outlines"] or {}).get("leakage")
    if leakage and leakage["scans"]:
        messages.append(
            f"Leakage: the measurement weights were trained on {counted(leakage['patients'], 'patient')} of these "
            f"scans, which flatters Dice and the volumes: {named(leakage['scans'])}."
        )
    if unusable := [match.case.source.scan_id for match in matches if not match.usable]:
        messages.append(f"The nodules of degenerate and failed scans count as missed: {named(unusable)}.")
    messages += _unmatched(m["unmatched"], "predictions")
    if m["comparison"]:
        messages += _comparison_warnings(m["comparison"], m["nodules"])
    if tied := [x.case.source.scan_id for x in matches if set(x.outcomes) == {Outcome.OVER_LIMIT}]:
        messages.append(f"Over {MAX_DETECTIONS} marks share the best score, so none of them counts, in {named(tied)}.")
    if 0 < m["nodules"] < FEW_NODULES:
        messages.append(f"Only {counted(m['nodules'], 'nodule')}: the figures are rough, and so are their intervals.")
    elif m["cpm_ci"] and positive_patients < FEW_PATIENTS:
        messages.append(
            f"The nodules are from only {counted(positive_patients, 'patient')}: the intervals are too narrow."
        )
    if unmeasured := sum(int((match.case.nodules.diameters < 0).sum()) for match in matches):
        messages.append(
            f"No size is given for {counted(unmeasured, 'nodule')}. Matching and sensitivity by size assume "
            f"{UNMEASURED_DIAMETER_MM:g} mm, and the box overlap metrics count them as missed."
        )
    if warned := [match.case.source.scan_id for match in matches if match.usable and match.result.warnings]:
        messages.append(
            f"There are warnings for {len(warned):,} of {counted(m['scans'], 'scan')}, which can limit what was "
            f"found: {named(warned, 3)}."
        )
    return messages


def _comparison_warnings(comparison: Mapping[str, Any], all_nodules: int) -> list[str]:
    messages = _unmatched({**comparison["unmatched"], "not_predicted": []}, "predictions of the second set")
    if left_out := comparison["left_out"]:
        messages.append(
            f"The comparison uses only the {counted(comparison['scans'], 'scan')} that both sets mention, and leaves "
            f"out {named(left_out)}. If a tool ran on a scan and detected nothing, list that scan in a scans.csv "
            "(columns scan_id and status) beside its predictions."
        )
    if unusable := comparison["statuses"]["degenerate"] + comparison["statuses"]["failed"]:
        messages.append(
            f"The second set has {counted(unusable, 'degenerate or failed scan')}. Their nodules count as missed, "
            "which affects the difference."
        )
    if 0 < comparison["nodules"] < min(FEW_NODULES, all_nodules):
        messages.append(
            f"The comparison has only {counted(comparison['nodules'], 'nodule')}: its interval is too narrow."
        )
    return messages


def _unmatched(ids: Mapping[str, Sequence[str]], what: str) -> list[str]:
    messages = []
    if extra := ids["not_listed"]:
        messages.append(f"The {what} for {counted(len(extra), 'unlisted scan')} are left out: {named(extra)}.")
    if absent := ids["not_predicted"]:
        messages.append(
            f"The {what} do not mention {counted(len(absent), 'listed scan')}, scored as having no marks: "
            f"{named(absent)}."
        )
    return messages


def status_counts(statuses: Mapping[str, int]) -> str:
    """Such as "8 ok, 0 recovered, 0 degenerate, 1 failed"."""
    return ", ".join(f"{count:,} {status}" for status, count in statuses.items())


def with_interval(fields: Mapping[str, Any], name: str) -> str:
    """The field `name` with its `name_ci`, such as "0.912 (95% CI 0.880 to 0.941)"."""
    value, interval = fields[name], fields[f"{name}_ci"]
    if value is None:
        return "undefined"
    if interval and interval[0] < interval[1]:  # an interval of zero width would suggest certainty
        return f"{value:.3f} (95% CI {interval[0]:.3f} to {interval[1]:.3f})"
    return f"{value:.3f}"

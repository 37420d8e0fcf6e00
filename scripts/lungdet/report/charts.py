"""The FROC curve, the Bland-Altman plot and the training curves. The same data gives the same bytes."""

import io
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, StrMethodFormatter

from lungdet.phrases import counted
from lungdet.scoring.evaluation import CURVE_RATES, Evaluation
from lungdet.scoring.froc import RATES
from lungdet.scoring.wording import status_counts, with_interval

logging.getLogger("fontTools").setLevel(logging.WARNING)  # it logs every glyph that it puts in a PDF

BLUE, ORANGE, RED, GREY = "#14649b", "#c96a0a", "#b3261e", "#5b6773"
LOG_BASES = {"loss": 10, "gradient_norm": 10, "loss_scale": 2}
BINS = 500  # more steps than this are drawn as means with their range


def svg(figure: Figure) -> bytes:
    """For the page, without a date."""
    return _save(figure, "svg", {"Date": None})


def pdf(figure: Figure) -> bytes:
    """For print, without a date."""
    return _save(figure, "pdf", {"CreationDate": None})


def froc(evaluation: Evaluation) -> Figure:
    """Sensitivity against false positives per scan, with the 95% band and any second set of results."""
    m, curve = evaluation.metrics, evaluation.curve
    figure = Figure(figsize=(6.2, 4.6), layout="constrained")
    axes = _styled(figure.add_subplot(), "Sensitivity")
    axes.set_xscale("log")
    axes.set(xlim=(RATES[0], RATES[-1]), ylim=(0, 1.01), xlabel="False positives per scan")
    axes.set_xticks(RATES, ["1/8", "1/4", "1/2", "1", "2", "4", "8"])
    axes.minorticks_off()
    # The figure is also used without the report, so its title gives the statuses and any leakage.
    title = f"{counted(m['nodules'], 'nodule')} in {counted(m['scans'], 'scan')} ({status_counts(m['statuses'])})"
    if m["scans_with_warnings"]:
        title += f"\n{counted(m['scans_with_warnings'], 'scan')} with warnings"
    if m["leakage"] and m["leakage"]["patients"]:
        title += f"\nLeakage: {counted(m['leakage']['patients'], 'patient')} also in the training set"
    axes.set_title(title, loc="left", fontsize=9, color=GREY)
    if m["cpm"] is None:
        axes.text(1, 0.55, f"No curve: {m['undefined']['cpm']}", ha="center", color=GREY)
        return figure

    axes.fill_between(CURVE_RATES, *curve.interval.T, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(CURVE_RATES, curve.value, color=BLUE, label=f"CPM {with_interval(m, 'cpm')}")
    axes.plot(RATES, m["sensitivity"], "o", color=BLUE, markersize=4, clip_on=False)
    subset = ""
    if m["comparison"] and m["comparison"]["left_out"]:
        subset = f", {counted(m['comparison']['scans'], 'shared scan')}"
    if evaluation.shared_curve is not None:
        label = f"First set{subset}: {with_interval(m['comparison'], 'first_cpm')}"
        axes.plot(CURVE_RATES, evaluation.shared_curve, ":", color=BLUE, label=label)
    if evaluation.compared_curve is not None:
        label = f"Second set{subset}: {with_interval(m['comparison'], 'cpm')}"
        axes.plot(CURVE_RATES, evaluation.compared_curve, "--", color=ORANGE, label=label)
    point = m["operating_point"]
    if point and RATES[0] <= point["false_positives_per_scan"] <= RATES[-1]:
        place = point["false_positives_per_scan"], point["sensitivity"]
        axes.plot(*place, "D", color="black", markersize=5, clip_on=False, label="Operating threshold")
    axes.legend(loc="lower right" if m["sensitivity"][3] > 0.4 else "upper left", edgecolor="none", fontsize=9)
    return figure


def bland_altman(evaluation: Evaluation) -> Figure:
    """Measured minus reference volume against their mean: in mm³, and in percent, which suits a wide range of sizes."""
    m, pairs = evaluation.metrics["outlines"], evaluation.outlines
    figure = Figure(figsize=(12, 4.2), layout="constrained")
    title = f"Volume of {counted(len(pairs), 'nodule')}, measured minus reference"
    if m["leakage"] and m["leakage"]["patients"]:
        title += f"\nLeakage: {counted(m['leakage']['patients'], 'patient')} also in the training set (red crosses)"
    figure.suptitle(title, x=0.01, ha="left", fontsize=9, color=GREY)
    means = np.array([pair.mean_mm3 for pair in pairs])
    seen = np.array([pair.trained_on for pair in pairs], bool)
    panels = [("mm3", " mm³", "Difference (mm³)"), ("percent", "%", "Difference (% of the mean)")]
    for axes, (key, unit, axis_label) in zip(figure.subplots(1, 2), panels, strict=True):
        _styled(axes, axis_label)
        axes.set(xscale="log", xlabel="Mean of the two volumes (mm³)")
        if not pairs:
            axes.text(0.5, 0.5, "No nodule has both outlines", ha="center", color=GREY, transform=axes.transAxes)
            continue
        differences = np.array([getattr(pair, f"difference_{key}") for pair in pairs])
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.plot(means[~seen], differences[~seen], "o", color=BLUE, markersize=4, alpha=0.7)
        axes.plot(means[seen], differences[seen], "x", color=RED, markersize=5)
        bias, limits = m[f"volume_difference_{key}"]["bias"], m[f"volume_difference_{key}"]["limits_of_agreement"]
        form = "+,.0f" if abs(differences).max() > 200 else "+.1f"
        axes.axhline(bias, color=ORANGE, label=f"Bias {bias:{form}}{unit}")
        if limits:
            label = f"95% limits {limits[0]:{form}} to {limits[1]:{form}}{unit}"
            axes.axhline(limits[0], color=ORANGE, linestyle="--", linewidth=1, label=label)
            axes.axhline(limits[1], color=ORANGE, linestyle="--", linewidth=1)
        axes.set_xlim(means.min() / 2, means.max() * 2)
        steps = (1,) if means.max() > 100 * means.min() else (1, 2, 5)
        axes.xaxis.set(major_locator=LogLocator(subs=steps), major_formatter=StrMethodFormatter("{x:,.10g}"))
        axes.minorticks_off()
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=9)
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    return figure


def training(steps: Sequence[Mapping[str, Any]], validations: Sequence[Mapping[str, Any]]) -> Figure:
    """One panel for each quantity that the run has, over a shared axis of steps."""
    names = ("loss", "loss_scale", "gradient_norm", "learning_rate")
    series = {key: np.array([step[key] for step in steps], np.float64) for key in ("step", *names)}
    scored = [v for v in validations if v["cpm"] is not None]
    layout = ["loss", "cpm"] if scored else ["loss"]
    layout += [key for key in names[1:] if np.isfinite(series[key]).any()]
    heights = [2.6] + [1.4] * (len(layout) - 1)
    figure = Figure(figsize=(10, sum(heights) + 0.5), layout="constrained")
    column = figure.subplots(len(layout), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    panels = dict(zip(layout, column, strict=True))

    for key, axes in panels.items():
        if key == "cpm":
            _validations(_styled(axes, "Validation CPM"), scored)
        else:
            _styled(axes, key.replace("_", " ").capitalize())
            _plot_series(axes, series["step"], series[key], LOG_BASES.get(key))
    if skipped := [step["step"] for step in steps if step["skipped"]]:
        width = max(1, series["step"].max() // BINS)
        places = np.unique(np.array(skipped) // width * width)
        loss = panels["loss"]
        loss.vlines(places, 0, 0.06, transform=loss.get_xaxis_transform(), color=RED, label="Skipped steps")
        loss.legend(loc="upper right", frameon=False, fontsize=9)
    column[-1].set_xlabel("Step")
    column[-1].xaxis.set(major_locator=MaxNLocator(integer=True), major_formatter=StrMethodFormatter("{x:,.0f}"))
    figure.align_ylabels()
    return figure


def _plot_series(axes: Axes, steps: np.ndarray, values: np.ndarray, base: int | None) -> None:
    finite = np.isfinite(values)
    starts = np.unique(np.linspace(0, len(steps), BINS, endpoint=False).astype(int))
    with np.errstate(invalid="ignore"):  # a bin without a finite value is drawn as a gap
        mean = np.add.reduceat(np.where(finite, values, 0), starts) / np.add.reduceat(finite.astype(int), starts)
    low, high = np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)
    axes.fill_between(steps[starts], low, high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(steps[starts], mean, color=BLUE, linewidth=1.2, marker="." if len(starts) < 50 else "")
    positive = values[finite & (values > 0)]
    if base and len(positive) and positive.max() > base * positive.min():
        axes.set_yscale("log", base=base)
        axes.yaxis.set(major_formatter=StrMethodFormatter("{x:g}"))
        if base == 10 and positive.max() < 300 * positive.min():
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.minorticks_off()


def _validations(axes: Axes, scored: Sequence[Mapping[str, Any]]) -> None:
    axes.plot([v["step"] for v in scored], [v["cpm"] for v in scored], ".-", color=BLUE, linewidth=1.2)
    if best := next((v for v in reversed(scored) if v["best"]), None):
        axes.plot(best["step"], best["cpm"], "o", color=ORANGE, label="Best weights")
        axes.legend(loc="lower right" if best["cpm"] > 0.5 else "upper right", frameon=False, fontsize=9)
    axes.set_ylim(-0.05, 1.05)


def _styled(axes: Axes, label: str) -> Axes:
    axes.set_ylabel(label)
    axes.grid(color="#e3e8ec", linewidth=0.8)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(GREY)
    axes.tick_params(color=GREY, labelsize=9)
    return axes


def _save(figure: Figure, kind: str, metadata: dict[str, None]) -> bytes:
    stream = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "lungdet", "pdf.fonttype": 42}):  # journals refuse Type 3 fonts
        figure.savefig(stream, format=kind, metadata=metadata)
    return stream.getvalue()

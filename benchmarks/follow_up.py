"""Follow-up on simulated pairs of real scans: registration, matching, growth, repeatability and cost."""

import argparse
import itertools
import json
import logging
import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import lungdet
from benchmarks.simulated_visits import Motion, Protocol, cube_stamps, scattered, visit
from benchmarks.speed import process
from lungdet.anatomy.lungs import lungs_of
from lungdet.anatomy.reading import read_scan
from lungdet.assessment.growth import growth_limit
from lungdet.followup.elastix import register
from lungdet.geometry import ball_diameter, to_indices
from lungdet.scans.discovery import find_scans
from lungdet.scans.phantoms import save_nifti

# The first visit keeps the scan's pose. Every visit gets noise of its own.
PAIRS = {
    "same": (Protocol(), Protocol()),
    "sharp": (Protocol(), Protocol(kernel=1.5, pixel_scale=1.15)),
    "soft": (Protocol(kernel=1.0), Protocol(kernel=-1.0, pixel_scale=0.9)),
    "contrast": (Protocol(), Protocol(contrast_hu=200)),
    "partial": (Protocol(), Protocol(heights=(0.0, 0.55))),
    "1.25 to 2.5 mm": (Protocol(1.25), Protocol(2.5)),
    "2.5 to 1.25 mm": (Protocol(2.5), Protocol(1.25, kernel=0.7)),
    "2.5 to 5 mm": (Protocol(2.5), Protocol(5.0)),
}
# Each fate's volume at the two visits, and how many of a pair's pasted nodules have it.
FATES = {
    "unchanged": ((1, 1), 10),
    "doubled": ((1, 2), 7),
    "halved": ((2, 1), 2),
    "from 3 mm": ((None, 1), 1),
    "pasted": ((0, 1), 2),
    "removed": ((1, 0), 2),
}
FALSE_ALARMS = ("new", "resolved", "growing")
SIZES_MM = ((0, 5), (5, 7), (7, 10), (10, 99))


def real_scans(data, part):
    entries = json.loads((data / "scans" / "datalist.json").read_text())[part]
    return [find_scans(data / "scans" / entry["image"])[0] for entry in entries]


def simulate(data, part, folder, seed):
    """Write the pairs and their table of visits, and return what is true of each."""
    rng = np.random.default_rng(seed)
    stamps, model, sources = cube_stamps(data, part), lungdet.load_model(), real_scans(data, part)
    fates = [fate for fate, (_, count) in FATES.items() for _ in range(count)]
    truth, rows = {}, ["scan_id,patient,day"]
    for index, (kind, protocols) in enumerate([*PAIRS.items()] * 3):
        scan = read_scan(sources[(index + index // len(PAIRS) * (len(sources) > 3)) % len(sources)])
        own = model.detect(scan.hu, scan.affine)
        chosen = [stamps[number] for number in rng.choice(len(stamps), len(fates), replace=False)]
        nodules = scattered(scan, chosen, own.findings.boxes[: len(own.measurements)], rng)
        motions = Motion(scan, rng, 0, strength=0), Motion(scan, rng, rng.uniform(-25, 20))
        name = f"pair{index:02d}"
        for time_point, (motion, protocol) in enumerate(zip(motions, protocols, strict=True)):
            pasted = []
            for nodule, fate in zip(nodules, fates, strict=False):
                volume = FATES[fate][0][time_point]
                pasted.append(
                    replace(nodule, scale=3 / nodule.stamp.diameter_mm if volume is None else np.cbrt(volume))
                )
            later = visit(scan, motion, replace(protocol, noise_hu=rng.uniform(15, 40)), pasted, rng)
            save_nifti(later, folder / "scans" / f"{name}_{time_point}.nii")
            rows.append(f"{name}_{time_point},{name},{365 * time_point}")
        points = rng.choice(lungs_of(scan).points(), 2000)
        centres = np.array([nodule.centre for nodule in nodules])
        places = [motion.from_original(np.vstack([centres, points])) for motion in motions]
        indices = to_indices(places[1], later.affine)
        margins = np.minimum(indices, np.array(later.hu.shape) - 1 - indices)[:, 2] * later.affine[2, 2]
        about = [(fate, one.stamp.diameter_mm, one.is_solid) for fate, one in zip(fates, nodules, strict=False)]
        truth[name] = {"kind": kind, "nodules": about, "places": np.array(places).tolist(), "margins": margins.tolist()}
    (folder / "visits.csv").write_text("\n".join(rows))
    return truth


def outcomes(truth, growth):
    """Each followed nodule with its fate. `own` is one of the scan's own findings, most of which are false."""
    for (name, _), group in itertools.groupby(growth, lambda row: (row["patient"], row["nodule"])):
        rows, pair = list(group), truth[name]
        found = {"pair": name, "kind": pair["kind"], "rows": rows, "fate": "own", "index": None, "is_covered": True}
        for index, (fate, diameter_mm, is_solid) in enumerate(pair["nodules"]):
            near = [
                row["coordX"] is not None
                and np.linalg.norm([row[f"coord{axis}"] for axis in "XYZ"] - np.array(places[index]))
                < 2 + 0.65 * diameter_mm
                for row, places in zip(rows, pair["places"], strict=True)
            ]
            if any(near):
                found |= {"fate": fate, "index": index, "diameter_mm": diameter_mm, "is_solid": is_solid}
                found |= {"is_near": all(near), "is_covered": pair["margins"][index] > diameter_mm}
        yield found | {"change": rows[1]["change"]}


def share(flags):
    flags = list(flags)
    return f"{sum(flags)} of {len(flags)} ({np.mean(flags):.1%})" if flags else "none"


def report(truth, growth):
    found = [one for one in outcomes(truth, growth) if one["is_covered"]]
    found = [
        one for one in found if "not_covered" not in [row["change"] for row in one["rows"]] or one["fate"] != "own"
    ]
    by_nodule = defaultdict(list)
    for one in found:
        if one["fate"] in ("unchanged", "doubled", "halved"):
            by_nodule[one["pair"], one["index"]].append(one)

    def is_matched(tracks):
        seen = (t["is_near"] and t["change"] not in ("new", "resolved", "not_covered") for t in tracks)
        is_lost = any(
            "could not be measured in both" not in (t["rows"][1]["note"] or "")
            and not all(row["volume_mm3"] for row in t["rows"])
            for t in tracks
        )
        return all(seen) and not is_lost

    print(
        "Matched, of the pasted nodules in both scans that are a finding in one:",
        share(map(is_matched, by_nodule.values())),
    )
    print("Followed twice, as the detector gave two findings:", share(len(own) > 1 for own in by_nodule.values()))
    for fate in (*FATES, "own"):
        print(f"{fate:>10}:", dict(Counter(one["change"] for one in found if one["fate"] == fate).most_common()))
    for kind in (None, *PAIRS):
        own = [one for one in found if kind in (None, one["kind"])]
        unchanged = [one for one in own if one["fate"] in ("unchanged", "own")]
        doubled = [one for one in own if one["fate"] == "doubled" and one["is_solid"] and one["diameter_mm"] >= 6]
        print(
            f"{kind or 'All':>15}: false alarms {share(one['change'] in FALSE_ALARMS for one in unchanged)},",
            f"indeterminate {share(one['change'] == 'indeterminate' for one in unchanged)};",
            f"doubled and growing {share(one['change'] == 'growing' for one in doubled)}",
        )
    rises = [one["rows"] for one in found if one["fate"] in ("unchanged", "own") and one["rows"][0]["lung_rads"]]
    print(
        "Unchanged, in a higher category:",
        share((second["lung_rads"] or "") > first["lung_rads"] for first, second in rises),
    )
    repeatability([one for one in found if one["fate"] == "unchanged"])


def repeatability(unchanged):
    print("95% of the unchanged pasted nodules' volumes differ by less than (count), and the limit of growth:")
    for is_thick, is_solid in itertools.product((False, True), (True, False)):
        cells = []
        for low, high in SIZES_MM:
            ratios, limits = [], []
            for one in unchanged:
                first, second = one["rows"]
                if second["volume_change_percent"] is None or not low <= ball_diameter(first["volume_mm3"]) < high:
                    continue
                if (first["type"] == "solid") == is_solid and one["kind"].endswith(" 5 mm") == is_thick:
                    ratios.append(abs(np.log1p(second["volume_change_percent"] / 100)))
                    limits.append(growth_limit(first["volume_mm3"], first["type"], 5 if is_thick else 2.5))
            figures = (
                f"{np.expm1(np.quantile(ratios, 0.95)):.0%} ({len(ratios)}), {np.median(limits):.0%}" if ratios else "-"
            )
            cells.append(f"{low} to {high} mm: {figures}")
        print(f"  {'solid' if is_solid else 'subsolid'}, {'5 mm' if is_thick else 'thin'} slices | ", " | ".join(cells))


def registration(truth, folder, sources):
    errors, similarities = [], []
    for name, pair in truth.items():
        found = register(*(read_scan(find_scans(folder / "scans" / f"{name}_{time}.nii")[0]) for time in (0, 1)))
        first, second = np.array(pair["places"])[:, np.array(pair["margins"]) > 0]
        errors += np.linalg.norm(found(first) - second, axis=1).tolist()
        similarities.append(found.similarity)
    print("Error of a mapped point in mm, median, 95% and 99%:", np.quantile(errors, (0.5, 0.95, 0.99)).round(2))
    print(f"Similarity of one chest: {min(similarities):.2f} to {max(similarities):.2f}")
    others = [register(read_scan(a), read_scan(b)).similarity for a, b in itertools.pairwise(sources)]
    print(f"Similarity of {len(others)} pairs of two chests: {min(others):.2f} to {max(others):.2f}")


def cost(folder, name):
    """Whole processes, on one pair."""
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        (work / "scans").mkdir()
        for file in (folder / "scans").glob(f"{name}_*"):
            (work / "scans" / file.name).symlink_to(file.absolute())
        for task in ("detect", "follow_up"):
            keys = ["--input", work / "scans", "--visits", folder / "visits.csv", "--output_dir", work / task]
            seconds, peak_gb = process("-m", "lungdet", task, *keys)
            print(f"{name}, {task}: {seconds:.1f} s, {peak_gb:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path, help="for the pairs, 3 GB; a second run resumes")
    parser.add_argument("--part", choices=("training", "validation"), default="validation")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--sections", default="growth,registration,cost")
    arguments = parser.parse_args()
    logging.getLogger("lungdet").setLevel(logging.ERROR)
    folder, sections = arguments.folder, arguments.sections.split(",")
    if not (folder / "truth.json").exists():
        truth = simulate(arguments.data, arguments.part, folder, arguments.seed)
        (folder / "truth.json").write_text(json.dumps(truth))
    truth = json.loads((folder / "truth.json").read_text())
    if "growth" in sections:
        done = lungdet.follow_up(folder / "scans", folder / "results", visits=folder / "visits.csv", resume=True)
        print(len(truth), "pairs;", len(done.problems), "problems;", Counter(row["status"] for row in done.visits))
        report(truth, done.growth)
    if "registration" in sections:
        registration(truth, folder, real_scans(arguments.data, "training") + real_scans(arguments.data, "validation"))
    if "cost" in sections:
        cost(folder, "pair00")


if __name__ == "__main__":
    main()

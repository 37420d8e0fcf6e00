"""The fault drill's second part: ordinary accidents with scans, files and weights, given to the lungdet command.

    python -m benchmarks.drill_accidents [scans] [files] [limits] [weights] [work] [statistics]

Every cell is what was seen to happen. The command fails if that is not what the accident should lead to.
"""

import csv
import gzip
import json
import math
import os
import re
import resource
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch

from benchmarks.spoilt_scans import ACCIDENTS, adult_chest, affine
from lungdet.records import Scan
from lungdet.scans.phantoms import phantom, save_nifti, write_phantoms
from tests.writing import ct_slices, write_series, write_volume

ROOT = Path(__file__).parents[1]
MODEL = ROOT / "models" / "model.pt"
CAPS = {resource.RLIMIT_DATA: 2 * 2**30, resource.RLIMIT_CPU: 60}
TINY_RUN = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 1, "patch_size": "24,24,24", "mining_interval": 0}


def lungdet(task, folder, *, capped=False, **keys):
    """The exit status and the log of the command, with `folder` as its bundle_root."""

    def set_caps():
        for what, limit in CAPS.items() if capped else ():
            resource.setrlimit(what, (limit, limit))

    words = [word for key, value in ({"bundle_root": folder} | keys).items() for word in (f"--{key}", str(value))]
    done = subprocess.run(
        [sys.executable, "-m", "lungdet", task, *words],
        cwd=ROOT,
        capture_output=True,
        text=True,
        preexec_fn=set_caps,
        timeout=300 if capped else None,
        check=False,
    )
    return done.returncode, done.stdout + done.stderr


def verdicts(folder):
    """Each scan's status and events, from the files that `detect` wrote. `crop` is shown only if the scan is ok."""
    events = [json.loads(line) for line in (folder / "eval" / "health.jsonl").read_text().splitlines()]
    with (folder / "eval" / "scans.csv").open(encoding="utf-8-sig") as stream:
        rows = list(csv.DictReader(stream))
    found = {}
    for row in rows:
        kinds = list(dict.fromkeys(event["kind"] for event in events if event.get("scan_id") == row["scan_id"]))
        kinds = [kind for kind in kinds if kind != "crop" or row["status"] == "ok"]
        found[row["scan_id"]] = f"`{row['status']}`" + (f"; logs `{'`, `'.join(kinds)}`" if kinds else "")
    return found


def refusal(status, log, name):
    if "Traceback" in log or status < 0:
        return "Crashes"
    return "Goes on" if not status else "Refuses it by name" if name in log else "Refuses it"


def small_scan(path, seed=0):
    save_nifti(phantom(seed, extent_mm=(96, 72, 64))[0], path)
    return path


def scans(folder):
    save_nifti(Scan(adult_chest(), affine()), folder / "in" / "base.nii")
    for n, accident in enumerate(ACCIDENTS.values()):
        hu = accident.change(adult_chest()).round().astype(np.int16)
        save_nifti(Scan(hu, accident.affine), folder / "in" / f"scan{n}.nii")
    # The drawn anatomy is unlike a real one: it gives hundreds of findings to outline, and an unexplained opacity.
    lungdet("detect", folder, input=folder / "in", second_stage=False, measurement=False)
    found = verdicts(folder)
    yield "None", "`ok`$", found["base"]
    for n, (name, accident) in enumerate(ACCIDENTS.items()):
        yield name, f"`{accident.status}`.*`{accident.kind}`", found[f"scan{n}"]


def files(folder):
    cohort = folder / "in"
    small_scan(cohort / "sound.nii.gz")
    (cohort / "empty").mkdir()
    for n in range(5):
        (cohort / "empty" / f"IM{n}.dcm").touch()
    with tarfile.open(cohort / "archive.tar.gz", "w:gz") as archive:
        archive.add(cohort / "sound.nii.gz", "ct.nii.gz")
    write_volume(cohort / "headless.mhd").unlink()
    (cohort / "loop.nii.gz").symlink_to("loop.nii.gz")
    for name, old, new in (("size", "DimSize = 20", "DimSize = 18"), ("type", "MET_SHORT", "MET_CHAR")):
        header = write_volume(cohort / f"{name}.mhd")
        header.write_text(header.read_text().replace(old, new))
    for number, name in enumerate(("zeroed", "absent")):
        datasets = ct_slices(adult_chest(), series=f"1.2.{number}", step=(0, 0, 2.5), PixelSpacing=[1.5, 1.5])
        for path in write_series(cohort / name, datasets)[30:100]:
            path.write_bytes(bytes(path.stat().st_size)) if name == "zeroed" else path.unlink()
    lungdet("detect", folder, input=cohort)
    found = verdicts(folder)
    for title, names, expected in (
        ("A sound scan among the following", ["sound"], "`ok`"),
        ("A folder of empty files", ["empty"], "`failed`"),
        ("A tar archive", ["archive"], "`failed`"),
        ("A raw file without its header", ["headless"], "`failed`"),
        ("A looping symlink", ["loop"], "`failed`"),
        ("An .mhd with the wrong size", ["size"], "`failed`"),
        ("An .mhd with the wrong type", ["type"], "`failed`"),
        ("70 of 120 DICOM files zeroed", ["zeroed", "1.2.0"], "`(degenerate|failed)`"),
        ("70 of 120 DICOM files absent", ["absent", "1.2.1"], "`(degenerate|failed)`"),
    ):
        yield title, expected, next((found[key] for key in found if key.startswith(tuple(names))), "Has no row")


def limits(folder):
    def run(task, name, **keys):
        return refusal(*lungdet(task, folder / name.replace(".", "-"), capped=True, **keys), name)

    def detect(name):
        return run("detect", name, input=folder / name)

    hu = adult_chest()[::3, ::3, ::2]
    save_nifti(Scan(hu, np.diag([30.0, 30, 30, 1])), folder / "vast.nii.gz")
    yield "A small file whose spacing makes 7 cubic metres", "Refuses it by name", detect("vast.nii.gz")

    header = nibabel.Nifti1Image(hu, np.eye(4)).header
    header.set_data_shape((1024, 1024, 1900))
    header.set_data_offset(352)
    zeros = gzip.compress(bytes(2**21 * 19))
    (folder / "bomb.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(4)) + zeros * 100)
    yield "A gzip of 4 MB that expands to 4 GB", "Refuses it by name", detect("bomb.nii.gz")

    write_volume(folder / "piped.mhd")
    (folder / "piped.raw").unlink()
    os.mkfifo(folder / "piped.raw")
    yield "A header that points at a pipe", "Refuses it by name", detect("piped.mhd")

    small_scan(folder / "in" / "a.nii.gz")
    with (folder / "line.csv").open("wb") as stream:
        for _ in range(1024):
            stream.write(b"7" * 2**20)
    outcome = run("check", "line.csv", dataset_dir=folder / "in", annotations=folder / "line.csv")
    yield "A CSV line of 1 GB", "Refuses it by name", outcome

    (folder / "nested.json").write_text("[" * 200_000 + "]" * 200_000)
    outcome = run("check", "nested.json", data_list_file_path=folder / "nested.json")
    yield "JSON nested 200,000 deep", "Refuses it by name", outcome


def weights(folder):
    scan, path = small_scan(folder / "a.nii.gz"), folder / "spoilt.pt"

    def detect(**changes):
        if changes:
            state = torch.load(MODEL)
            recipe = json.loads(state["lungdet_recipe"].numpy().tobytes()) | changes
            torch.save(state | {"lungdet_recipe": torch.tensor(list(json.dumps(recipe).encode())).byte()}, path)
        status, log = lungdet("detect", folder, input=scan, weights=path)
        return verdicts(folder)["a"] if "scans.csv" in log or not status else refusal(status, log, path.name)

    content = MODEL.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(65536) + content[middle + 65536 :])
    yield "64 kB of the file zeroed", "Refuses it by name", detect()
    yield "A threshold of 5", "Refuses it by name", detect(threshold=5)
    yield "A threshold of NaN", "Refuses it by name", detect(threshold=math.nan)
    yield "A reversed window", "Refuses it by name", detect(window_hu=[400, -1024])
    yield "A spacing of 0", "Refuses it by name", detect(spacing_mm=[0, 1, 1])
    yield "Weights that learnt nothing", "`degenerate`", detect(nothing_learnt=True)


def work(folder):
    def is_kept(content, within):
        return any(path.read_bytes() == content for path in within.rglob("*") if path.is_file())

    listed = write_phantoms(folder / "data", training=2, validation=0, extent_mm=(96, 72, 64))
    keys = TINY_RUN | {"data_list_file_path": listed, "cache_dir": folder / "cache", "val_share": 0}
    lungdet("train", run := folder / "train", **keys)
    first = (run / "models" / "model.pt").read_bytes()
    entry = next((folder / "cache").rglob("*.npy"))
    sound = entry.read_bytes()
    entry.write_bytes(sound[:50_000] + bytes(200_000) + sound[250_000:])
    unchanged = lungdet("train", run, **keys | {"epochs": 2, "resume": True})[1]
    yield "A finished run is resumed", "Keeps", "Keeps its model.pt" if is_kept(first, run) else "Overwrites it"
    yield "A cache entry is damaged", "Rebuilds", "Rebuilds it" if is_kept(sound, folder / "cache") else "Trains on it"
    log = lungdet("train", run, **keys | {"epochs": 3, "resume": True, "batch_size": 2})[1]
    named = log.count("batch_size") > unchanged.count("batch_size")
    yield "A run is resumed with another batch size", "Names", "Names the change" if named else "Goes on"

    header, run = write_volume(folder / "in" / "a.nhdr").rename(folder / "in" / "a.nrrd"), folder / "detect"
    (run / "eval" / "sr").mkdir(parents=True)
    (own := run / "eval" / "sr" / "notes.txt").write_text("mine")
    lungdet("detect", run, input=header)
    yield "The output folder holds a user's `sr/`", "Leaves", "Leaves it" if own.exists() else "Moves it"
    raw = next(header.parent.glob("a.raw*"))
    raw.write_bytes(bytes(raw.stat().st_size))
    lungdet("detect", run, input=header, resume=True)
    outcome = "Reuses the old result" if verdicts(run)["a"].startswith("`ok`") else "Reads it again"
    yield "The raw file of a .nrrd changes before `detect --resume`", "Reads", outcome


def statistics(folder):
    names = [f"scan{n}" for n in range(7)]
    (folder / "scans.txt").write_text("\n".join(names))
    for file, last, value, count in (
        ("truth", "diameter_mm", 10, 7),
        ("a", "probability", 1, 7),
        ("b", "probability", 1, 3),
    ):
        rows = "".join(f"{name},0,0,0,{value}\n" for name in names[:count])
        (folder / f"{file}.csv").write_text(f"seriesuid,coordX,coordY,coordZ,{last}\n{rows}")
    given = {"annotations": "truth.csv", "predictions": "a.csv", "compare": "b.csv", "scans": "scans.txt"}
    lungdet("score", folder, **{key: folder / name for key, name in given.items()})
    difference = json.loads((folder / "eval" / "metrics.json").read_text())["comparison"]["difference"]
    yield (
        "Equal predictions, for 7 scans and for 3 of them",
        "Reports a difference of 0$",
        f"Reports a difference of {difference:g}",
    )


SECTIONS = {
    scans: "Accident to a chest",
    files: "File in a cohort",
    limits: "Input, under caps of 2 GB and 60 CPU seconds",
    weights: "Weights file",
    work: "Earlier work",
    statistics: "Comparison",
}


def print_tables(names=()):
    """Returns the rows whose outcome is wrong."""
    if unknown := set(names) - {section.__name__ for section in SECTIONS}:
        sys.exit(f"There is no section called {', '.join(sorted(unknown))}.")
    wrong = []
    for section, heading in SECTIONS.items():
        if names and section.__name__ not in names:
            continue
        print(f"\n| {heading} | lungdet |\n|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            for title, expected, outcome in section(Path(folder)):
                print(f"| {title} | {outcome} |", flush=True)
                wrong += [] if re.match(expected, outcome) else [title]
    return wrong


if __name__ == "__main__" and (failures := print_tables(sys.argv[1:])):
    sys.exit(f"lungdet did not do as it should: {', '.join(failures)}")

"""The fault drill: each fault against lungdet and against a plain loop of stock MONAI parts, as a Markdown table.

    python -m benchmarks.drill

It ends with the tables of `benchmarks.drill_accidents`. Every cell is what was seen to happen. The command fails if
lungdet's is not what the fault should lead to.
"""

import json
import math
import os
import random
import re
import sys
import tempfile
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import torch

from benchmarks import drill_accidents, plain_loop
from benchmarks.sabotage import overlay, started
from lungdet import cli
from lungdet.scans.phantoms import write_phantoms
from lungdet.settings import BUNDLE

KEYS = {
    "device": "cpu",
    "precision": "fp32",
    "epochs": 3,
    "steps_per_epoch": 8,
    "batch_size": 1,
    "patch_size": [48, 16, 16],
}


@dataclass(frozen=True)
class Fault:
    name: str
    expected: str  # a pattern for lungdet's outcome
    harm: str | None = None  # for `sabotage.strike`, before each of `steps`
    steps: range = range(12, 13)
    data: str | None = None  # for `spoil`
    keys: dict = field(default_factory=dict)


TRAINING = [
    Fault("None", "Finishes$"),
    Fault("NaN in a batch", "Finishes.*skipped_step", "nan_input"),
    Fault("NaN in a batch, bf16", "Finishes.*skipped_step", "nan_input", keys={"precision": "bf16"}),
    Fault("Infinity in a batch, fp16", "Finishes.*skipped_step", "infinite_input", keys={"precision": "fp16"}),
    Fault("A NaN gradient, no scaler", "Finishes.*skipped_step", "nan_gradient"),
    Fault(
        "Real fp16 overflow in the forward pass",
        "Finishes.*precision_widened",
        "large_weights",
        keys={"precision": "fp16", "epochs": 6},
    ),
    Fault(
        "NaN gradients in 200 steps in a row, fp16",
        "Stops.*rollback",
        "nan_gradient",
        range(12, 212),
        keys={"precision": "fp16", "epochs": 28},
    ),
    Fault("NaN in 200 batches in a row", "Stops.*rollback", "nan_input", range(12, 212), keys={"epochs": 28}),
    Fault("A NaN weight", "Finishes.*rollback", "nan_weights"),
    Fault("NaN BatchNorm statistics", "Finishes.*rollback", "nan_statistics"),
    Fault("A diverging learning rate", "(Finishes|Stops).*rollback", keys={"learning_rate": 30, "epochs": 5}),
    Fault("NaN voxels in a training scan", "Finishes.*nonfinite_voxels", data="nan first"),
    Fault("NaN voxels in a validation scan", "Finishes.*nonfinite_voxels", data="nan last"),
    Fault("A truncated file", "Finishes.*scan_set_aside", data="cut"),
    Fault("Most files truncated", "Stops", data="cut most"),
    Fault("A scan without nodules", "Finishes$", data="healthy"),
    Fault("A list of one scan", "Finishes$", data="one"),
    Fault("Scans smaller than the patch", "Finishes$", keys={"patch_size": [112, 16, 16]}),
    Fault("A box without size", "Finishes.*box_without_size", data="flat"),
    Fault("SIGTERM", "Resumes to the same", "SIGTERM"),
    Fault("A full disk", "Resumes to the same", "full_disk"),
    Fault("kill -9 at three random moments", "Resumes to the same", "SIGKILL", range(0), keys={"epochs": 12}),
]
# The end of a state dict entry's name, what it is filled with, and the precision.
EVALUATION = {
    "NaN scores": ("cls_logits.bias", math.nan, "fp32"),
    "NaN scores, bf16": ("cls_logits.bias", math.nan, "bf16"),
    "NaN boxes": ("bbox_reg.bias", math.nan, "fp32"),
    "NaN BatchNorm statistics": ("running_var", math.nan, "fp32"),
    "Constant scores": ("cls_logits.weight", 0, "fp32"),
    "Saturated scores": ("cls_logits.bias", 50, "fp32"),
    "Collapsed boxes": ("bbox_reg.bias", -30, "fp32"),
    "Absurd boxes": ("bbox_reg.bias", 4, "fp32"),
}


def spoil(how, entries, folder):
    def replace(entry, write):
        path = folder / f"spoilt-{Path(entry['image']).name}"
        write(path, Path(entry["image"]))
        entry["image"] = str(path)

    def with_nan(path, original):
        values = (image := nibabel.load(original)).get_fdata(dtype=np.float32)
        values[::8, ::8, ::8] = math.nan
        nibabel.save(nibabel.Nifti1Image(values, image.affine), path)

    if how in ("nan first", "nan last"):
        replace(entries[0 if how == "nan first" else -1], with_nan)
    elif how in ("cut", "cut most"):
        for entry in entries[: 1 if how == "cut" else 3]:
            replace(entry, lambda path, original: path.write_bytes(original.read_bytes()[:9999]))
    elif how == "healthy":
        entries[0].update(box=[], label=[])
    elif how == "flat":
        entries[0]["box"] = [[*box[:3], 0, 0, 0] for box in entries[0]["box"]]
    return entries[:1] if how == "one" else entries


def train(ours, keys, harm, steps):
    """In a process of its own, which leaves the cause of its end in a file."""
    folder = Path(keys["bundle_root"])
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    (folder / "begun").touch()
    try:
        if ours:
            cli.run("train", keys | {"resume": True} | ({"preset": overlay(folder, harm, steps)} if harm else {}))
        else:
            plain_loop.train(keys, harm, steps)
    except (Exception, SystemExit) as error:
        (folder / "error").write_text(brief(error))
        sys.exit(1)


def brief(error):
    while error.__cause__:
        error = error.__cause__
    words = re.split(r"[.:,] |\n", re.sub(r"\S*/\S*", "", str(error)).removeprefix("lungdet: error: "))[0].split()
    return f'"{" ".join(words[:9]).rstrip(".")}{" ..." * (len(words) > 9)}"'


def attempt(ours, keys, harm=None, steps=(), kill_after=None):
    """The final weights, or None; the reason if there are none; and the seconds taken."""
    folder = Path(keys["bundle_root"])
    folder.mkdir(exist_ok=True)
    for name in ("begun", "error"):
        (folder / name).unlink(missing_ok=True)
    process = started(train, ours, keys, harm, steps)
    while process.is_alive() and not (folder / "begun").exists():
        time.sleep(0.01)
    start = time.perf_counter()
    process.join(kill_after)
    process.kill()
    process.join()
    if process.exitcode:
        return None, (folder / "error").read_text() if (folder / "error").exists() else "killed", 0
    return torch.load(next(folder.rglob("checkpoint.pt")))["model"], "", time.perf_counter() - start


def after_interruption(ours, fault, keys):
    unbroken, _, seconds = attempt(ours, keys | {"bundle_root": keys["bundle_root"] + "-unbroken"})
    rng = random.Random(0)
    for kill_after in [None] if fault.steps else [rng.uniform(0.1, 0.3) * seconds for _ in range(3)]:
        assert attempt(ours, keys, fault.harm, fault.steps, kill_after)[0] is None, "the run was not interrupted"
    weights, error, _ = attempt(ours, keys)
    if weights is None:
        return f"Cannot resume: {error}"
    return f"Resumes to {'the same' if all(torch.equal(weights[n], unbroken[n]) for n in weights) else 'other'} weights"


def after_training(ours, fault, keys, folder):
    keys = keys | {"bundle_root": str(folder / ("ours" if ours else "plain"))}
    if fault.expected.startswith("Resumes"):
        return after_interruption(ours, fault, keys)
    weights, error, _ = attempt(ours, keys, fault.harm, fault.steps)
    if weights is None:
        outcome = f"{'Stops' if ours else 'Aborts'}: {error}"
    else:
        outcome = "Finishes" if all(value.isfinite().all() for value in weights.values()) else "Ends with NaN weights"
    health = Path(keys["bundle_root"], "eval", "health.jsonl")
    kinds = [json.loads(line)["kind"] for line in health.read_text().splitlines()] if health.exists() else []
    # With or without a fault, runs this short learn nothing, and phantoms this small are crops.
    routine = ("stopped", "loss_scale_search", "nothing_learnt", "crop")
    kinds = [kind for kind in dict.fromkeys(kinds) if kind not in routine]
    return outcome + (f"; logs `{'`, `'.join(kinds)}`" if kinds else "")


def after_evaluation(ours, folder, entry, suffix, value, precision):
    torch.manual_seed(0)
    detector = plain_loop.small_detector()
    state = torch.load(BUNDLE / "models" / "model.pt") if ours else detector.network.state_dict()
    state[next(name for name in state if name.endswith(suffix))].fill_(value)
    if ours:
        torch.save(state, folder / "spoilt.pt")
        keys = {"weights": str(folder / "spoilt.pt"), "input": entry["image"], "output_dir": str(folder / "out")}
        started(quietly, "detect", keys | {"precision": precision}).join()
        events = map(json.loads, (folder / "out" / "health.jsonl").read_text().splitlines())
        event = next((event for event in events if event["kind"] != "crop"), {"status": "ok", "kind": "nothing"})
        return f"Marks the scan `{event['status']}`; logs `{event['kind']}`"
    if "bbox" in suffix:  # an untrained network has no candidates whose boxes could be wrong
        detector.box_selector.score_thresh = 0.0
    try:
        (found,) = plain_loop.evaluate(detector, [entry], precision)
    except Exception as error:
        return f"Aborts: {brief(error)}"
    return {0: "Reports no nodules", 1: "Reports one nodule"}.get(
        count := len(found["box"]), f"Reports {count} nodules"
    )


def quietly(task, keys):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    cli.run(task, keys)


def main():
    wrong = []

    def row(name, expected, outcome):
        ours = outcome(True)
        print(f"| {name} | {ours} | {outcome(False)} |", flush=True)
        wrong.extend([] if re.match(expected, ours) else [name])

    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        listed = json.loads(write_phantoms(root, training=4, validation=0, extent_mm=(96, 72, 64)).read_text())
        clean = [entry | {"image": str(root / entry["image"])} for entry in listed["training"]]
        print("| Fault in training | lungdet | Plain loop |\n|---|---|---|")
        for n, fault in enumerate(TRAINING):
            (folder := root / str(n)).mkdir()
            (folder / "list.json").write_text(
                json.dumps({"training": spoil(fault.data, list(map(dict, clean)), folder)})
            )
            keys = KEYS | fault.keys | {"data_list_file_path": str(folder / "list.json"), "cache_dir": str(root)}
            if keys["precision"] == "fp16":  # a whole scan takes minutes in fp16 on a CPU
                keys |= {"val_share": 0, "mining_interval": 0}
            row(fault.name, fault.expected, partial(after_training, fault=fault, keys=keys, folder=folder))
        print("\n| Fault in the weights, in evaluation | lungdet | Plain loop |\n|---|---|---|")
        for title, (suffix, value, precision) in EVALUATION.items():
            outcome = partial(
                after_evaluation, folder=root, entry=clean[0], suffix=suffix, value=value, precision=precision
            )
            row(title, "Marks the scan `degenerate", outcome)
    wrong += drill_accidents.print_tables()
    if wrong:
        sys.exit(f"lungdet did not do as it should: {', '.join(wrong)}")


if __name__ == "__main__":
    main()

"""Running the bundle as its users do, and reading what it wrote."""

import csv
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from monai.bundle import ConfigWorkflow
from torch.utils._pytree import tree_flatten

from benchmarks.sabotage import started
from lungdet import cli

ROOT = Path(__file__).parents[1]
SHIPPED = ROOT / "models" / "model.pt"


def run(task, keys=(), **more):
    """In this process. An error for the user is a SystemExit that holds its message."""
    cli.run(task, dict(keys, **more))


def run_apart(task, keys=(), **more):
    """In a process that may be killed. Returns its exit status."""
    return exit_status(started(cli.run, task, dict(keys, **more)))


def exit_status(process):
    process.join(400)
    process.kill()
    return process.exitcode


def start_monai(stdout, *words, **variables):
    """`python -m monai.bundle` in a process that has imported MONAI already, and appends its output to a file."""
    return started(_monai_command, stdout, list(map(str, words)), os.environ | variables)


def _monai_command(stdout, words, variables):
    os.chdir(ROOT)
    os.environ.update(variables)
    with stdout.open("a") as stream:
        os.dup2(stream.fileno(), 1)
    sys.argv[1:] = words
    runpy.run_module("monai.bundle", run_name="__main__")


def flags(keys):
    return [word for name, value in keys.items() for word in (f"--{name}", str(value))]


def python(*words, cwd=ROOT, **variables):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=400)


def build_trainer(keys, *overlays, **more):
    files = [str(ROOT / "configs" / "train.json"), *overlays]
    workflow = ConfigWorkflow(files, workflow_type="train", logging_file=False, **keys | more)
    workflow.initialize()
    return workflow.trainer


def events(folder, kind=None):
    records = map(json.loads, (folder / "health.jsonl").read_text().splitlines())
    return [record for record in records if kind in (None, record["kind"])]


def read_json(path):
    return json.loads(path.read_text())


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.DictWriter(stream, list({name: None for row in rows for name in row}))
        writer.writeheader()
        writer.writerows(rows)
    return path


def identical(a, b):
    """Whether two nests of tensors and numbers are equal bit for bit."""
    (left, left_shape), (right, right_shape) = tree_flatten(a), tree_flatten(b)
    same = (torch.equal(x, y) if torch.is_tensor(x) else x == y for x, y in zip(left, right, strict=True))
    return left_shape == right_shape and all(same)


def edited_list(data_list, folder, edit):
    """A copy of a data list in `folder`, after `edit` has changed its content in place."""
    content = read_json(data_list)
    for entry in content["training"] + content["validation"]:
        entry["image"] = str(data_list.parent / entry["image"])
    edit(content)
    (folder / "list.json").write_text(json.dumps(content))
    return str(folder / "list.json")


def nodule_table(data_list, path):
    """The nodules of all scans of a data list, as LUNA16 lists them."""
    content = read_json(data_list)
    entries = [*content["training"], *content["validation"]]
    rows = [[entry["image"].partition(".")[0], *box[:4]] for entry in entries for box in entry["box"]]
    path.write_text("seriesuid,x,y,z,diameter\n" + "".join(",".join(map(str, row)) + "\n" for row in rows))
    return path


def write_overlay(folder, content, name="overlay"):
    (path := folder / f"{name}.json").write_text(json.dumps(content))
    return str(path)


def documented_overlay(page, name, folder):
    """The YAML block of a page in docs/ that starts with `# name.yaml`, as a file."""
    (block,) = re.findall(rf"```yaml\n(# {name}\.yaml\n.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (path := folder / f"{name}.yaml").write_text(block)
    return str(path)


def weights_of(path):
    return {name: value for name, value in torch.load(path).items() if name != "lungdet_recipe"}

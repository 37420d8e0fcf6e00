"""What the guards cost a healthy run, and what poisoned steps and the other matcher cost the demo.

python -m benchmarks.guards
"""

import contextlib
import functools
import io
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from ignite.engine import Events
from monai.bundle import ConfigWorkflow

import lungdet
from benchmarks.sabotage import overlay
from lungdet import cli

FAULTS = ("nan_input", "infinite_input", "nan_gradient")


def demo(folder, **keys):
    with contextlib.redirect_stdout(io.StringIO()):
        cli.run("demo", {"output_dir": str(folder), **keys})
    metrics = json.loads((folder / "evaluate" / "metrics.json").read_text())
    skipped = (folder / "train" / "health.jsonl").read_text().count('"skipped_step"')
    return f"{skipped} | {metrics['sensitivity'][3]:.3f} | {metrics['cpm']:.3f}"


def guards_share(folder):
    """The CPU time of the four guarding handlers over that of the steps, in the default recipe without data loading."""
    keys = {"data_list_file_path": str(folder / "phantoms" / "datalist.json"), "cache_dir": str(folder / "cache")}
    workflow = ConfigWorkflow(
        str(cli.CONFIGS / "train.json"),
        workflow_type="train",
        logging_file=False,
        bundle_root=str(folder),
        **keys,
        epochs=6,
        val_share=0,
    )
    workflow.initialize()
    guards = (lungdet.SkipStepHandler, lungdet.DivergenceHandler, lungdet.RollbackHandler, lungdet.LostScanHandler)
    spent = defaultdict(list)

    def timed(name, method):
        @functools.wraps(method)
        def call(*arguments):
            start = time.process_time()
            method(*arguments)
            spent[name].append(time.process_time() - start)

        return call

    for guard in guards:
        for name in vars(guard).keys() & {"_before_step", "_check_step", "_after_step", "_after_epoch"}:
            setattr(guard, name, timed(name, getattr(guard, name)))
    trainer, starts, steps = workflow.trainer, [], []
    trainer.add_event_handler(Events.GET_BATCH_COMPLETED, lambda: starts.append(time.process_time()))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: steps.append(time.process_time() - starts[-1]))
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.run()
    return sum(map(sum, spent.values())) / sum(steps), statistics.mean(steps)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder, steps = Path(name), random.Random(0).sample(range(1, 301), 30)
        poison = ",".join(overlay(folder, fault, steps[n::3]) for n, fault in enumerate(FAULTS))
        runs = {
            "Clean": {},
            "A tenth of its steps poisoned": {"preset": f"quick,{poison}"},
            "`--matcher hungarian`": {"matcher": "hungarian"},
        }
        print("| Demo | Steps skipped | Sensitivity at 1 false positive a scan | CPM |\n|---|---|---|---|")
        for n, (title, keys) in enumerate(runs.items()):
            print(f"| {title} | {demo(folder / str(n), **keys)} |", flush=True)
        share, step = guards_share(folder / "0")
        print(f"\nThe guards take {share:.1%} of a healthy step of {1000 * step:.0f} ms.")


if __name__ == "__main__":
    main()

"""Time and memory on LIDC-IDRI-0001 beside stock MONAI in the model zoo's settings, as Markdown tables.

python -m benchmarks.speed DATA [--device cuda] [--precision fp32,bf16]
    [--parts processes,rounding,patches]
"""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
from functools import cache
from pathlib import Path

import fire
import nibabel
import numpy as np
import torch
from scipy import ndimage

from benchmarks import stock
from benchmarks.cohort import packed_series
from lungdet.api import load_image
from lungdet.detector.detector import Detector
from lungdet.detector.network import RetinaNet, inference_copy
from lungdet.detector.weights import load_network
from lungdet.devices import autocast, choose_device, choose_precision
from lungdet.geometry import RAS_TO_LPS
from lungdet.pipeline.recipes import make_recipe
from lungdet.pipeline.transforms import PrepareScand
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Scan
from lungdet.scans.phantoms import save_nifti
from lungdet.settings import BUNDLE, Settings
from lungdet.training.augment.acquisition import RandAcquisitiond
from lungdet.training.augment.pose import RandPosed
from lungdet.training.batches import PatchDataset
from lungdet.training.intake import scan_cache

SHIPPED = BUNDLE / "models" / "model.pt"
TUMOUR = [56.2, 86.3, -115.9, 23.4, 23.4, 23.4]
BATCHES = 12
# A child's peak memory starts from its parent's, so a small process in between does the measuring.
METER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def process(*words):
    """The seconds and the peak resident gigabytes of a Python process."""
    start = time.perf_counter()
    kibibytes = subprocess.check_output([sys.executable, "-c", METER, sys.executable, "-W", "ignore", *map(str, words)])
    return time.perf_counter() - start, int(kibibytes) * 1024 / 1e9


def seconds(function, *args):
    """On one thread of a CPU it is CPU time, which other programs disturb less."""
    clock = time.perf_counter if torch.get_num_threads() > 1 or torch.cuda.is_available() else time.process_time
    start = clock()
    function(*args)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return clock() - start


@cache
def peer_process(weights, series, device):
    """The peer has one precision: fp32 on a CPU, and fp16 on a GPU."""
    return process("-m", "benchmarks.stock", weights, series, "--device", device)


def processes(folder, series, scan, device, precision):
    save_nifti(scan, folder / "once.nii")
    finer = np.diag([0.5, 0.5, 0.4, 1])
    save_nifti(Scan(ndimage.zoom(scan.hu, (2, 2, 2.5), order=1), scan.affine @ finer), folder / "tenfold.nii")
    os.sync()

    def ours(weights, scans, command=("lungdet", "detect")):
        keys = ("--weights", weights, "--device", device, "--precision", precision, "--output_dir", folder / "out")
        return process("-m", *command, "--input", scans, *keys)

    bundle = ("monai.bundle", "run", "--config_file", BUNDLE / "configs" / "inference.json")
    ours(SHIPPED, series, bundle)  # so that no row pays for a cold disk
    peer = peer_process(folder / "zoo.pt", series, device)
    print("| One process, from DICOM to results | Seconds | Times the peer's speed | Peak GB |\n|---|---|---|---|")
    for name, (taken, memory) in {
        "The peer": peer,
        "The zoo's network": ours(folder / "zoo.pt", series),
        "The shipped model": ours(SHIPPED, series),
        "The same through `monai.bundle run`": ours(SHIPPED, series, bundle),
    }.items():
        print(f"| {name} | {taken:.1f} | {peer[0] / taken:.1f} | {memory:.2f} |")
    print("\n| The shipped model, from NIfTI | Seconds | Peak GB |\n|---|---|---|")
    for name, file in (("The scan", "once.nii"), ("With ten times the voxels", "tenfold.nii")):
        print("| {} | {:.1f} | {:.2f} |".format(name, *ours(SHIPPED, folder / file)))


@torch.no_grad()
def rounding(folder, series, scan, device, precision):
    """On one small window, as nothing but the rounding is to differ."""
    start = load_network(folder / "zoo.pt").to(device)
    image = PrepareScand(start, meta_tensor=False)({"scan": scan})["image"][0]
    images = image[None, None, 64:160, 64:160, 96:144].to(device)

    def scores(network, precision):
        with autocast(device, precision):
            return network(images)[0, :3].float().sigmoid()

    reference = scores(inference_copy(start), "fp32")
    print("| The zoo's network | Mean change of a score from torch's fp32 | Largest |\n|---|---|---|")
    for name, frozen in (
        ("With torch's convolutions", inference_copy(start)),
        ("As it runs", Detector(start).fast_network),
    ):
        change = (scores(frozen, precision) - reference).abs()
        print(f"| {name} | {change.mean():.1g} | {change.max():.2g} |")


def patches(folder, scan):
    grid, path = covering_grid(scan, stock.SPACING_MM), folder / "resampled.nii.gz"
    nibabel.save(nibabel.Nifti1Image(resample(scan, grid), RAS_TO_LPS @ grid.affine), path)
    entry = {"image": str(path), "box": [TUMOUR], "label": [0]}
    recipe = make_recipe(Settings(architecture="resnet50"), None, for_training=True)
    start, transforms = RetinaNet(recipe), [RandPosed(), RandAcquisitiond()]
    ours = PatchDataset(
        [entry], start, scan_cache(start, folder / "cache"), (192, 192, 80), folder, transforms=transforms
    )
    theirs = stock.patches()
    theirs.set_random_state(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in a loader's worker
    peer = sum(seconds(theirs, dict(entry)) for _ in range(BATCHES)) / BATCHES
    taken = sum(seconds(ours.__getitem__, step) for step in range(BATCHES)) / BATCHES
    torch.set_num_threads(threads)
    print("| Four training patches of 192 x 192 x 80 | Seconds | Times the peer's speed |\n|---|---|---|")
    print(f"| The peer | {peer:.2f} | 1.0 |\n| lungdet | {taken:.2f} | {peer / taken:.1f} |")


def main(data, device="cpu", precision="auto", parts=("processes", "rounding", "patches")):
    packed = packed_series(data)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tarfile.open(packed) as archive:
            archive.extractall(folder / "dicom", filter="data")
        source, scan = load_image(folder / "dicom")
        # Every window has candidates with these weights, so the box tower is never skipped.
        torch.save(stock.seeded_zoo_network().state_dict(), folder / "zoo.pt")
        device = choose_device(device)
        for asked in [precision] if isinstance(precision, str) else precision:
            chosen = choose_precision(asked, device)
            print(f"In {chosen}:\n")
            for part in (processes, rounding):
                if part.__name__ in parts:
                    part(folder, source.path, scan, device, chosen)
                    print(flush=True)
        if "patches" in parts:
            patches(folder, scan)


if __name__ == "__main__":
    fire.Fire(main)

"""Time and memory on LIDC-IDRI-0001 beside stock MONAI in the model zoo's settings, as Markdown tables.

python -m benchmarks.speed ../shared/data [--device cuda] [--parts processes,network,rounding,patches]
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import fire
import nibabel
import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import stock
from lungdet.api import load_image
from lungdet.augment.acquisition import RandAcquisitiond
from lungdet.augment.pose import RandPosed
from lungdet.devices import DTYPES, choose_device, choose_precision
from lungdet.geometry import RAS_TO_LPS
from lungdet.inference.detector import Detector
from lungdet.inference.inferer import WindowInferer
from lungdet.inference.transforms import PrepareScand
from lungdet.model.network import RetinaNet
from lungdet.model.weights import load_network
from lungdet.preprocess.resampling import covering_grid, resample
from lungdet.records import Scan
from lungdet.scans.phantoms import save_nifti
from lungdet.settings import BUNDLE, Settings
from lungdet.tasks.networks import starting_network
from lungdet.training.batches import PatchDataset
from lungdet.training.intake import scan_cache

SHIPPED = BUNDLE / "models" / "model.pt"
TUMOUR = [56.2, 86.3, -115.9, 23.4, 23.4, 23.4]
COHORT, BATCHES = 10, 12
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
    start = time.perf_counter()
    function(*args)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def processes(folder, series, scan, device):
    for n in range(COHORT):
        shutil.copytree(series, folder / "cohort" / str(n))
    save_nifti(scan, folder / "once.nii")
    save_nifti(Scan(np.tile(scan.hu, (2, 1, 5)), scan.affine), folder / "tenfold.nii")
    os.sync()

    def ours(weights, scans, command=("lungdet", "detect")):
        return process(
            "-m", *command, "--input", scans, "--weights", weights, "--device", device, "--output_dir", folder / "out"
        )

    bundle = ("monai.bundle", "run", "--config_file", BUNDLE / "configs" / "inference.json")
    ours(SHIPPED, series, bundle)  # so that no row pays for a cold disk
    peer = process("-m", "benchmarks.stock", folder / "zoo.pt", series, "--device", device)
    print("| One process, from DICOM to results | Seconds | Times the peer's speed | Peak GB |\n|---|---|---|---|")
    cohort = ours(SHIPPED, folder / "cohort")
    for name, (taken, memory) in {
        "The peer": peer,
        "The zoo's network": ours(folder / "zoo.pt", series),
        "The shipped model": ours(SHIPPED, series),
        "The same through `monai.bundle run`": ours(SHIPPED, series, bundle),
        f"The shipped model, for each of {COHORT} scans": (cohort[0] / COHORT, cohort[1]),
    }.items():
        print(f"| {name} | {taken:.1f} | {peer[0] / taken:.1f} | {memory:.2f} |")
    print("\n| The shipped model, from NIfTI | Seconds | Peak GB |\n|---|---|---|")
    for name, file in (("The scan", "once.nii"), ("Ten of it, tiled into one volume", "tenfold.nii")):
        print("| {} | {:.1f} | {:.2f} |".format(name, *ours(SHIPPED, folder / file)))


def network(folder, series, scan, device):
    device = choose_device(device)
    precision = choose_precision("auto", device)
    matrix = torch.randn((side := 4096 if device.type == "cpu" else 16384), side, device=device).to(DTYPES[precision])
    peak = 2 * side**3 / min(seconds(torch.mm, matrix, matrix) for _ in range(5))
    print(f"| Detector alone, in {precision} | Seconds | TFLOP | Share of matmul's {peak / 1e12:.2f} TFLOP/s |")
    print("|---|---|---|---|")
    for name, path in (("The zoo's network", folder / "zoo.pt"), ("The shipped model", SHIPPED)):
        detector = Detector(load_network(path).to(device))
        image = PrepareScand(detector.network, meta_tensor=False)({"scan": scan})["image"][0]
        detector(image[:64, :64, :64], precision)
        taken = seconds(detector, image, precision)
        with FlopCounterMode(display=False) as counter:
            for spans in detector.inferer.tiles(image.shape, detector.recipe):
                RetinaNet(detector.recipe).to("meta")(
                    torch.empty(1, 1, *(s.stop - s.start for s in spans), device="meta")
                )
        work = counter.get_total_flops()
        print(f"| {name} | {taken:.2f} | {work / 1e12:.2f} | {work / taken / peak:.0%} |")


def rounding(folder, series, scan, device):
    """On one small window, as nothing but the rounding is to differ."""
    start = load_network(folder / "zoo.pt").to(choose_device(device))
    image = PrepareScand(start, meta_tensor=False)({"scan": scan})["image"]
    image = image[None, :, 64:160, 64:160, 96:144].to(choose_device(device))

    @torch.inference_mode()
    def scores(exact, dtype):
        network = Detector(start, WindowInferer(mode="blended" if exact else "tiled")).network
        with torch.autocast(image.device.type, dtype, enabled=dtype != torch.float32):
            return network(image)[0, :3].float().sigmoid()

    reference = scores(True, torch.float32)
    print("| The zoo's network in bf16 | Mean change of a score from fp32 | Largest |\n|---|---|---|")
    for name, exact in (("Direct convolutions", True), ("As it runs by default", False)):
        change = (scores(exact, torch.bfloat16) - reference).abs()
        print(f"| {name} | {change.mean():.4f} | {change.max():.4f} |")


def patches(folder, series, scan, device):
    grid, path = covering_grid(scan, stock.SPACING_MM), folder / "resampled.nii.gz"
    nibabel.save(nibabel.Nifti1Image(resample(scan, grid), RAS_TO_LPS @ grid.affine), path)
    entry = {"image": str(path), "box": [TUMOUR], "label": [0]}
    start, transforms = starting_network(Settings(architecture="resnet50")), [RandPosed(), RandAcquisitiond()]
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


def main(data, device="cpu", parts=("processes", "network", "rounding", "patches")):
    if not (packed := Path(data, "dicom", "LIDC-IDRI-0001.tar.xz")).exists():
        sys.exit(f"{packed} does not exist. Give the folder that holds that DICOM series, packed; to make, as DATA.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with tarfile.open(packed) as archive:
            archive.extractall(folder / "dicom", filter="data")
        source, scan = load_image(folder / "dicom")
        # Every window has candidates with these weights, so the box tower is never skipped.
        torch.save(stock.seeded_zoo_network().state_dict(), folder / "zoo.pt")
        for part in (processes, network, rounding, patches):
            if part.__name__ in parts:
                part(folder, source.path, scan, device)
                print(flush=True)


if __name__ == "__main__":
    fire.Fire(main)

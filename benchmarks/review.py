"""The review page on a real chest in 500 slices of DICOM, alone and in a cohort of 1,000: waiting times and memory."""

import argparse
import copy
import csv
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import pydicom

from benchmarks.browsing import LAPTOP, chromium, served, wait_for_picture

SLICES, COHORT, OPENED = 500, 1000, 12
NOTCHES, NOTCH_MS = 150, 20
# Turns the wheel at a steady rate, and notes at each frame how many slices the picture is behind.
SPIN = """async ([notches, interval]) => {
  const canvas = document.getElementById("large"), start = Number(canvas.dataset.slice), behind = [];
  let turned = 0;
  const turn = () => canvas.dispatchEvent(new WheelEvent("wheel", { deltaY: 100 }));
  const timer = setInterval(() => turned < notches && ++turned && turn(), interval);
  while (Number(canvas.dataset.slice) !== start - notches) {
    await new Promise((resume) => requestAnimationFrame(() => setTimeout(resume)));
    behind.push([Number(canvas.dataset.slice), Number(canvas.dataset.slice) - (start - turned)]);
  }
  clearInterval(timer);
  return behind;
}"""


def write_long_series(data, folder):
    """LIDC-IDRI-0001, interpolated from 133 slices."""
    with tarfile.open(data / "dicom" / "LIDC-IDRI-0001.tar.xz") as tar:
        slices = [pydicom.dcmread(tar.extractfile(member)) for member in tar if member.name.endswith(".dcm")]
    slices.sort(key=lambda one: float(one.ImagePositionPatient[2]))
    heights = [float(one.ImagePositionPatient[2]) for one in slices]
    folder.mkdir()
    for number, place in enumerate(np.linspace(0, len(slices) - 1.001, SLICES), 1):
        below, above = slices[int(place)], slices[int(place) + 1]
        dataset = copy.deepcopy(below)
        dataset.PixelData = (
            ((1 - place % 1) * below.pixel_array + place % 1 * above.pixel_array).astype("<i2").tobytes()
        )
        dataset.ImagePositionPatient[2] = round(np.interp(place, range(len(slices)), heights), 4)
        dataset.InstanceNumber, dataset.SOPInstanceUID = number, pydicom.uid.generate_uid()
        dataset.save_as(folder / f"{number}.dcm")


def write_cohort(found, folder):
    """The results of 1,000 scans, which are all the one series."""
    shutil.copytree(found, folder)
    for name in ("scans.csv", "findings.csv"):
        header, *rows = csv.reader((found / name).read_text().splitlines())
        copies = [[f"{row[0]}~{number:08x}", *row[1:]] for number in range(COHORT) for row in rows]
        with (folder / name).open("w", newline="") as stream:
            csv.writer(stream).writerows([header, *copies])


def peak_gb(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1e6


def measure(browser, folder, scans):
    start = time.monotonic()
    with served(folder) as (process, url):
        listening = time.monotonic()
        page = browser.new_page(viewport=LAPTOP)
        page.goto(url)
        wait_for_picture(page, ["large"])
        print(
            f"{scans} scan(s): listening after {listening - start:.1f} s,",
            f"first picture {time.monotonic() - listening:.1f} s later",
        )
        page.wait_for_timeout(10_000)  # the measurer loads meanwhile
        shown, behind = np.array(page.evaluate(SPIN, [NOTCHES, NOTCH_MS])).T
        print(
            f"  {1000 // NOTCH_MS} notches a second:",
            f"{len(set(shown)) - 1} of {NOTCHES} slices drawn, at most {behind.max()} behind",
        )
        pressed = time.monotonic()
        page.keyboard.press("a")
        page.wait_for_selector("#scans .begun, #scans .done")
        print(f"  A verdict is saved in {time.monotonic() - pressed:.2f} s")
        peaks = [peak_gb(process)]
        for index in range(1, min(scans, OPENED)):
            page.keyboard.press("PageDown")
            page.wait_for_url(f"{url}#{index}")
            wait_for_picture(page, ["large"])
            peaks.append(peak_gb(process))
        print("  The server's peak GB after each scan:", " ".join(f"{peak:.2f}" for peak in peaks))
        page.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        scan, found, cohort = (Path(scratch, name) for name in ("scan", "found", "cohort"))
        write_long_series(data, scan)
        detect = [sys.executable, "-m", "lungdet", "detect", "--input", scan, "--output_dir", found]
        subprocess.run(detect, check=True, capture_output=True)
        write_cohort(found, cohort)
        measure(browser, found, 1)
        measure(browser, cohort, COHORT)


if __name__ == "__main__":
    main()

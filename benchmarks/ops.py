"""Time and peak memory of the box ops beside MONAI's, as a Markdown table. Fails if their results differ."""

import argparse
import ctypes
import math
import re
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from monai.apps.detection.utils.ATSS_matcher import ATSSMatcher
from monai.apps.detection.utils.box_coder import BoxCoder
from monai.apps.detection.utils.box_selector import BoxSelector
from monai.data.box_utils import clip_boxes_to_image, non_max_suppression
from torch import Tensor

from lungdet.ops import AnchorGrid, atss_assign, backend, nms, select_boxes

SIZES = ((6, 8, 4), (8, 6, 4), (10, 10, 6))  # the model zoo's anchors
SECONDS = 1.0  # spent on repeats of each measurement


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable
    monai: Callable
    equal: Callable[..., bool]  # of our result and MONAI's


def pyramid(image_size: tuple[int, int, int]) -> list[AnchorGrid]:
    x, y, z = image_size
    return [
        AnchorGrid(
            (x // (4 * scale), y // (4 * scale), z // (2 * scale)),
            (4 * scale, 4 * scale, 2 * scale),
            tuple(tuple(side * scale for side in size) for size in SIZES),
        )
        for scale in (1, 2, 4)
    ]


def nodules(count: int, image_size: tuple[int, int, int]) -> Tensor:
    centre, half = torch.rand(count, 3) * torch.tensor(image_size), 3 + 7 * torch.rand(count, 1) + torch.rand(count, 3)
    return torch.cat([centre - half, centre + half], dim=1)


def nms_case(scale: int, device: torch.device, *, per_cluster: int) -> Case:
    count, keep = 3000 * scale, 300 * scale
    boxes = nodules(count // per_cluster, (512, 512, 256)).repeat(per_cluster, 1) + 2 * torch.rand(count, 6)
    boxes, scores = boxes.to(device), (torch.randperm(count) / count).to(device)
    return Case(
        f"NMS, {count:,} {'scattered boxes' if per_cluster == 1 else f'boxes in clusters of {per_cluster}'}, "
        f"keeping {keep:,}",
        lambda: nms(boxes, scores, 0.22, max_boxes=keep),
        lambda: non_max_suppression(boxes, scores, 0.22, keep),
        torch.equal,
    )


def atss_case(scale: int, device: torch.device) -> Case:
    image_size = (192, 192, 80 * scale)
    grids, boxes = pyramid(image_size), nodules(3, image_size).to(device)
    anchors, cells = torch.cat([grid.boxes(device) for grid in grids]), [math.prod(grid.shape) for grid in grids]
    matcher = ATSSMatcher(num_candidates=4, center_in_gt=False)

    def equal(ours: tuple[Tensor, Tensor], matches: Tensor) -> bool:
        return torch.equal(torch.full_like(matches, -1).index_put(ours[:1], ours[1]), matches)

    return Case(
        f"ATSS, {len(anchors):,} anchors, {len(boxes)} boxes",
        lambda: atss_assign(boxes, grids),
        lambda: matcher(boxes, anchors, cells, len(SIZES))[1],
        equal,
    )


def selection_case(scale: int, device: torch.device) -> Case:
    image_size = (320, 320, 240 * scale)  # a chest at 1 x 1 x 1.25 mm
    grids, coder = pyramid(image_size), BoxCoder([1] * 6)
    selector = BoxSelector(apply_sigmoid=True, score_thresh=0.02, topk_candidates_per_level=1000)
    anchors, logits, deltas = [grid.boxes(device) for grid in grids], [], []
    for grid in grids:
        flat, passing = torch.full((len(grid),), -7.0), len(grid) // 500
        flat[torch.randperm(len(grid))[:passing]] = torch.linspace(-3.9, 3, passing)  # no two scores alike
        # Channels-last, which MONAI can flatten without a copy.
        logits.append(flat.to(device).view(*grid.shape, -1).movedim(-1, 0))
        deltas.append(torch.empty(*grid.shape, 6 * len(SIZES), device=device).uniform_(-0.5, 0.5).movedim(-1, 0))

    def ours() -> list:
        select = partial(select_boxes, threshold=0.02, max_boxes=1000, image_size=image_size)
        return [level[:3] for level in map(select, logits, deltas, grids)]

    def monai_level(logits: Tensor, deltas: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        boxes = coder.decode_single(deltas.movedim(0, -1).reshape(-1, 6), anchors)
        index, scores, labels = selector.select_top_score_idx_per_level(logits.movedim(0, -1).reshape(-1, 1))
        return clip_boxes_to_image(boxes[index], image_size, remove_empty=False)[0], scores, labels

    def equal(ours: list, theirs: list) -> bool:
        pairs = (pair for levels in zip(ours, theirs, strict=True) for pair in zip(*levels, strict=True))
        return all(a.shape == b.shape and torch.allclose(a, b, rtol=1e-6, atol=1e-5) for a, b in pairs)

    return Case(
        f"Select and decode, {sum(map(len, grids)):,} anchors",
        ours,
        lambda: list(map(monai_level, logits, deltas, anchors)),
        equal,
    )


def milliseconds(call: Callable, device: torch.device) -> float:
    """Wall time on a GPU. On a CPU it is CPU time, which other work on the machine disturbs less."""
    clock = time.perf_counter if device.type == "cuda" else time.process_time
    times: list[float] = []
    while sum(times) < SECONDS:
        start = clock()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(clock() - start)
    return 1000 * statistics.median(times)


def result_and_peak(call: Callable, device: torch.device) -> tuple[Any, float]:
    """The peak is in MB beyond what was in use before. On a CPU it is resident memory, which needs Linux with glibc."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(), (torch.cuda.max_memory_allocated(device) - before) / 1e6

    def high_water_mark() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to what is resident now
    before = high_water_mark()
    return call(), (high_water_mark() - before) / 1e6


def report(case: Case, device: torch.device) -> bool:
    """Print one row, and say whether the results were equal."""
    case.ours()  # compiles the kernels
    results, peaks = zip(*(result_and_peak(call, device) for call in (case.ours, case.monai)), strict=True)
    equal = case.equal(*results)
    ours, monai = (milliseconds(call, device) for call in (case.ours, case.monai))
    memory = [f"{peak:,.0f}" if peak >= 1 else "< 1" for peak in peaks]
    cells = case.name, f"{ours:,.2f}", f"{monai:,.1f}", f"{monai / ours:,.0f}x", *memory, "yes" if equal else "NO"
    print(f"| {' | '.join(cells)} |", flush=True)
    return equal


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    if device.type == "cuda" and not backend.kernels_work(device):
        sys.exit("The kernels cannot run here, so there is nothing to measure.")

    if device.type == "cpu":
        torch.set_num_threads(1)  # threads that wait for work use CPU time too
    torch.manual_seed(0)
    print("| Operation | lungdet, ms | MONAI, ms | Speed-up | lungdet, MB | MONAI, MB | Equal |")
    print("|---|--:|--:|--:|--:|--:|---|")
    cases = partial(nms_case, per_cluster=1), partial(nms_case, per_cluster=10), atss_case, selection_case
    equal = [report(case(scale, device), device) for case in cases for scale in (1, 10)]
    if not all(equal):
        sys.exit("Some results differ from MONAI's.")


if __name__ == "__main__":
    main()

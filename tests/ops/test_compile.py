"""Every kernel compiles for real GPUs, from the arguments that the ops really launch it with."""

import importlib
import pkgutil
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from lungdet.ops import atss_assign, box_iou, kernels, nms, select_boxes
from tests.ops.backends import giou_with_gradients, launches_of
from tests.ops.cases import DTYPES, SIZES, noise, pyramid, random_boxes


def calls():
    """Triton compiles a variant for each dtype, and another wherever an integer argument is 1."""
    for dtype, count in [(torch.float32, 1), (torch.float32, 3), (torch.float64, 3)]:
        boxes = random_boxes(count).to(dtype)
        yield box_iou, (boxes, boxes), {}
        yield giou_with_gradients, (boxes, boxes, noise(count)), {}
        yield nms, (boxes[:1].repeat(1100, 1), noise(1100), 0.2), {"max_boxes": count}
    yield atss_assign, (random_boxes(1), pyramid((8, 8, 8), (4, 4, 4), (2, 2, 2))), {}
    yield atss_assign, (random_boxes(1), pyramid((1, 1, 1), sizes=SIZES[:1])), {"candidates": 1}
    for dtype in DTYPES:
        maps = (noise(channels, 2, 3, 4).to(dtype) for channels in (3, 18))
        yield select_boxes, (*maps, *pyramid((2, 3, 4))), {"threshold": 0, "max_boxes": 9, "image_size": (9, 9, 9)}


@pytest.fixture(scope="module")
def launches(interpreter):
    return [launch for op, args, kwargs in calls() for launch in interpreter(launches_of, op, *args, **kwargs)]


def test_the_ops_launch_every_kernel(launches):
    modules = [importlib.import_module(m.name) for m in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}.")]
    defined = {name for module in modules for name in vars(module) if name.endswith("_kernel")}
    assert {name for _, name, _, _ in launches} == defined


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_without_atomics_or_approximate_arithmetic(launches, capability, monkeypatch, tmp_path):
    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    monkeypatch.setattr(triton.runtime.driver, "_active", gpu)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for module, name, args, options in launches:
        kernel = getattr(importlib.import_module(module), name)
        assembly = kernel.run(*args, **options | {"warmup": True}).asm  # compiles as a launch would, and stops there
        assert assembly["cubin"]
        assert f".target sm_{capability}" in assembly["ptx"]
        assert not re.search(r"\b(atom|red)\.", assembly["ptx"]), name
        if name in {"iou_kernel", "giou_kernel", "remove_kernel", "scan_kernel"}:
            assert not re.search(r"\b(fma\.|div\.full|div\.approx)", assembly["ptx"]), name

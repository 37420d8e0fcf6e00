import pytest
import torch

from benchmarks.sabotage import overlay
from lungdet.ops import backend
from tests.running import SHIPPED, events, read_json, run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("architecture", ["compact", "resnet50"])
def test_fp16_training_on_cuda_survives_a_real_overflow(tiny, tmp_path, architecture):
    assert backend.kernels_work(torch.device("cuda", 0))
    keys = {"device": "cuda", "precision": "fp16", "steps_per_epoch": 30, "patch_size": [48] * 3, "skip_patience": 3}
    run("train", tiny | keys, architecture=architecture, preset=overlay(tmp_path, "large_weights", [20]), val_share=0)
    assert events(tmp_path / "eval", "precision_widened")
    assert all(value.isfinite().all() for value in torch.load(tmp_path / "models/model.pt").values())


@pytest.mark.parametrize("precision", ["fp16", "bf16", "fp32"])
def test_cuda_finds_what_the_cpu_finds(phantoms, tmp_path, precision):
    best = {}
    for device, keys in (("cpu", {"precision": "fp32"}), ("cuda", {"precision": precision})):
        folder = tmp_path / device
        run("detect", keys, input=str(phantoms.parent), weights=str(SHIPPED), device=device, output_dir=str(folder))
        best[device] = [max(scan["label_scores"], default=0) for scan in read_json(folder / "detections.json")]
    assert best["cuda"] == pytest.approx(best["cpu"], abs=0.03)

import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import nibabel
import numpy as np
import pytest
import torch

import lungdet
from benchmarks import stock
from lungdet.detector.weights import download_zoo_weights, load_network
from tests.running import read_json, run

pytestmark = pytest.mark.usefixtures("blank_charts")


@pytest.fixture
def tumour(real_data, tmp_path):
    """Some 35 mm of real CT around the tumour of LIDC-IDRI-0001."""
    image = nibabel.load(real_data / "scans/LIDC-IDRI-0001.nii.gz")
    i, j, k = nibabel.affines.apply_affine(np.linalg.inv(image.affine), [-56.2, -86.3, -115.9]).astype(int)
    crop = image.slicer[i - 30 : i + 30, j - 22 : j + 23, k - 5 : k + 5]
    nibabel.save(nibabel.Nifti1Image(crop.get_fdata(dtype=np.float32), crop.affine), tmp_path / "tumour.nii")
    return tmp_path / "tumour.nii"


@pytest.mark.parametrize(
    ("window", "shifted"), [((512, 512, 192), False), ((512, 512, 192), True), ((48, 48, 16), False)]
)
def test_boxes_and_scores_equal_stock_monais_on_real_ct(zoo_network, zoo_weights, tumour, tmp_path, window, shifted):
    boxes, scores = stock.detect(stock.zoo_detector(zoo_network, window, shifted), tumour)
    keys = {"precision": "fp32", "crop_to_lungs": False, "infer_patch_size": window, "output_dir": str(tmp_path)}
    keys |= {"measurement": False}
    run("detect", keys | ({"anchor_offset": True} if shifted else {}), input=str(tumour), weights=str(zoo_weights))
    (ours,) = read_json(tmp_path / "detections.json")
    assert len(ours["box"]) == len(boxes) > 50
    # Scores that differ in their last bit may swap places.
    distances = np.abs(np.array(boxes)[:, None] - ours["box"]).max(2)
    assert distances.min(1).max() < 0.01
    assert np.array(ours["label_scores"])[distances.argmin(1)] == pytest.approx(scores, abs=1e-4)
    assert ("anchors unshifted" in (tmp_path / "lungdet.log").read_text()) != shifted


def test_zoo_weights_are_fine_tuned_with_their_recipe_and_still_fit_monais_network(zoo_weights, tiny, tmp_path):
    keys = {"epochs": 1, "steps_per_epoch": 2, "batch_size": 1, "val_share": 0, "train#dataloader#num_workers": 1}
    run("train", tiny | keys, weights=str(zoo_weights), patch_size=[48, 16, 16])
    recipe = load_network(tmp_path / "models/model.pt").recipe
    assert (recipe.spacing_mm, recipe.window_hu, recipe.anchor_offset) == (stock.SPACING_MM, (-1024, 300), False)
    misfits = stock.zoo_network().load_state_dict(torch.load(tmp_path / "models/model.pt"), strict=False)
    assert misfits.missing_keys == []
    assert {name.partition(".")[0] for name in misfits.unexpected_keys} == {"lungdet_recipe", "second_stage"}


def test_the_download_is_cached_and_explains_itself_when_it_fails(zoo_weights, tmp_path, monkeypatch, caplog):
    content, downloads, status = zoo_weights.read_bytes(), [], 403

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(
                status if self.path == "/MONAI/lung_nodule_ct_detection/resolve/main/models/model.pt" else 404
            )
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            downloads.append(self.wfile.write(content))

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path}
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", partial(huggingface_hub.hf_hub_download, **local))
        with pytest.raises(lungdet.LungdetError, match="give it with --weights FILE"):
            lungdet.load_model("zoo")
        status = 200
        assert lungdet.load_model("zoo").classes == ("nodule",)
        assert caplog.text.count(f"md5 {hashlib.md5(content).hexdigest()}, but the model zoo publishes b2e732a7") == 1
        status = 403
        monkeypatch.setattr("lungdet.detector.weights.ZOO_MD5", hashlib.md5(content).hexdigest())
        assert download_zoo_weights().read_bytes() == content
        assert caplog.text.count("md5") == 1
        server.shutdown()
    assert len(downloads) == 1

import json
import math
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from lungdet.detector.architectures import ARCHITECTURES
from lungdet.detector.network import RetinaNet
from lungdet.detector.recipe import RECIPE_KEY
from lungdet.detector.weights import file_sha256, load_network, load_tensors, save_tensors, with_recipe
from lungdet.errors import LungdetError
from lungdet.identities import text_hash
from lungdet.pipeline.networks import SHIPPED_SHA256
from tests.running import SHIPPED, identical


def test_a_file_is_a_flat_state_dict_that_carries_its_recipe(tmp_path):
    recipe = replace(
        ARCHITECTURES["compact"].recipe, classes=("é", "b"), threshold=0.4, anchor_offset=True, patients=("1", "2")
    )
    network = RetinaNet(recipe)
    save_tensors(tmp_path / "a.pt", with_recipe(network.state_dict(), recipe))
    assert all(map(torch.is_tensor, torch.load(tmp_path / "a.pt", weights_only=True).values()))
    loaded = load_network(tmp_path / "a.pt")
    assert loaded.recipe == recipe
    assert identical(loaded.state_dict(), network.state_dict())


def test_a_numpy_scalar_does_not_make_a_file_unreadable(tmp_path):
    save_tensors(tmp_path / "a.pt", {"history": [{"best": np.True_, "cpm": np.float64(0.5)}]})
    assert load_tensors(tmp_path / "a.pt") == {"history": [{"best": True, "cpm": 0.5}]}


def as_entry(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"regression_head.bbox_reg.bias": None}, "bbox_reg.bias' is missing"),
        ({"regression_head.bbox_reg.bias": torch.zeros(3)}, r"should be a tensor of shape \(18,\)"),
        ({"other": torch.zeros(3)}, "'other' is not one of its entries"),
        ({RECIPE_KEY: None, **{f"other{n}": torch.zeros(1) for n in range(20)}}, "fits no built-in network"),
        ({RECIPE_KEY: as_entry({"format_version": 4})}, "newer than this lungdet"),
        ({RECIPE_KEY: as_entry([])}, "is damaged"),
    ],
)
def test_weights_that_do_not_fit_are_refused_whole(tmp_path, change, cause):
    state = {name: value for name, value in (torch.load(SHIPPED) | change).items() if value is not None}
    torch.save(state, tmp_path / "odd.pt")
    with pytest.raises(LungdetError, match=rf"odd\.pt.*{cause}"):
        load_network(tmp_path / "odd.pt")


def test_the_shipped_weights_are_small_recognised_and_described_by_their_card():
    recipe = load_network(SHIPPED).recipe
    assert SHIPPED.stat().st_size + SHIPPED.with_name("measurement.pt").stat().st_size < 15e6
    assert file_sha256(SHIPPED) == SHIPPED_SHA256
    assert 0 < recipe.threshold < 1
    listed = SHIPPED.with_name("training_patients.txt").read_text().split()
    trained_on = {text_hash(f"LIDC-IDRI-{number:04d}") for number in range(1, 1013)} & set(recipe.patients)
    assert set(map(text_hash, listed)) == trained_on


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("threshold", 5),
        ("threshold", math.nan),
        ("window_hu", [400, -1024]),
        ("spacing_mm", [1, 0, 1]),
        ("strides", [[4, 4, 4.5], [8, 8, 8]]),
        ("anchors", [[[4, 4, 4]]]),
        ("nms_iou", -1),
        ("classes", []),
    ],
)
def test_an_invalid_recipe_is_refused_by_its_field(tmp_path, field, value):
    state = torch.load(SHIPPED)
    state[RECIPE_KEY] = as_entry(json.loads(state[RECIPE_KEY].numpy().tobytes()) | {field: value})
    torch.save(state, tmp_path / "odd.pt")
    with pytest.raises(LungdetError, match=rf"odd\.pt is invalid: {field}"):
        load_network(tmp_path / "odd.pt")


@pytest.mark.parametrize("place", [0.001, 0.3, 0.9, 0.999])
def test_a_zeroed_stretch_is_noticed(tmp_path, place):
    content = bytearray(SHIPPED.read_bytes())
    start = int(place * len(content))
    content[start : start + 512] = bytes(512)
    (tmp_path / "holed.pt").write_bytes(content)
    with pytest.raises(LungdetError, match=r"holed\.pt is damaged"):
        load_network(tmp_path / "holed.pt")


def test_a_weights_file_never_causes_an_import(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Net: pass")
    monkeypatch.syspath_prepend(tmp_path)
    network = load_network(SHIPPED)
    torch.save({"model": __import__("planted").Net()}, tmp_path / "pickled.pt")
    del sys.modules["planted"]
    named = with_recipe(network.state_dict(), replace(network.recipe, custom_network="planted.Net"))
    save_tensors(tmp_path / "named.pt", named)
    for name, cause in (("pickled.pt", "plain tensors"), ("named.pt", "Give the overlay")):
        with pytest.raises(LungdetError, match=cause):
            load_network(tmp_path / name)
    assert "planted" not in sys.modules

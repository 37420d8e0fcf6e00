import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from lungdet.errors import LungdetError
from lungdet.model.network import RECIPE_KEY, RetinaNet
from lungdet.model.recipe import RECIPES
from lungdet.model.weights import file_sha256, load_network, load_tensors, save_tensors, with_recipe
from lungdet.records import patient_hash
from lungdet.tasks.networks import SHIPPED_SHA256
from tests.running import SHIPPED, identical


def test_a_file_is_a_flat_state_dict_that_carries_its_recipe(tmp_path):
    recipe = replace(RECIPES["compact"], classes=("é", "b"), threshold=0.4, anchor_offset=True, patients=("1", "2"))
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
        ({RECIPE_KEY: None}, "does not fit the resnet50 network"),
        ({RECIPE_KEY: as_entry({"format_version": 2})}, "newer than this lungdet"),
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
    assert SHIPPED.stat().st_size < 10e6
    assert file_sha256(SHIPPED) == SHIPPED_SHA256
    assert 0 < recipe.threshold < 1
    listed = SHIPPED.with_name("README.md").read_text().split("```")[-2].split()
    assert sorted(patient_hash(f"LIDC-IDRI-{number}") for number in listed) == list(recipe.patients)

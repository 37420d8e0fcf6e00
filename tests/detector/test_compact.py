import copy

import pytest
import torch
from torch import nn

from lungdet.detector.backbones import CompactFeatures
from lungdet.detector.cpu import compact, winograd
from lungdet.detector.cpu.compact import SlabbedCompact
from lungdet.detector.detector import Detector
from lungdet.detector.network import inference_copy
from lungdet.detector.weights import load_network
from tests.running import SHIPPED


@pytest.fixture
def network(monkeypatch):
    monkeypatch.setattr(compact, "_MIN_PLANE", 0)
    torch.manual_seed(0)
    return load_network(SHIPPED).eval().requires_grad_(False)


class Unused(CompactFeatures):
    def forward(self, images):
        pytest.fail("The plain network ran.")


@pytest.fixture(params=["thin slabs", "one slab"])
def slabbed(request, network, monkeypatch):
    if request.param == "thin slabs":
        for name in ("_SLAB_VALUES", "_STEM_VOXELS", "_MIN_FAST_VALUES"):
            monkeypatch.setattr(compact, name, 1)
        monkeypatch.setattr(winograd, "_F6_CELLS", 1)
    frozen = inference_copy(network)
    frozen.feature_extractor.__class__ = Unused
    return SlabbedCompact(frozen)


@pytest.mark.parametrize("shape", [(8, 8, 8), (56, 16, 24), (104, 32, 8)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 0.15)])
def test_slabs_give_the_output_of_the_plain_network_in_float64(network, slabbed, shape, dtype, tolerance):
    images = torch.rand(1, 1, *shape)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        output = slabbed(images)
    assert output.dtype == dtype
    torch.testing.assert_close(
        output.double(), copy.deepcopy(network).double()(images.double()), atol=tolerance, rtol=0
    )


def test_slabs_leave_their_input_alone_and_hide_no_nan(network, slabbed):
    images = torch.rand(1, 1, 104, 16, 16)
    images[0, 0, 47, 3, 9] = torch.nan
    given, spoilt = images.clone(), network(images).isnan()
    assert spoilt.any()
    assert slabbed(images)[spoilt].isnan().all()
    torch.testing.assert_close(images, given, atol=0, rtol=0, equal_nan=True)


def replace_an_activation(network):
    network.feature_extractor.fine_level[0][2] = nn.Tanh()


def assign_a_forward(network):
    network.feature_extractor.body["fine"][1][2].forward = torch.tanh


def add_a_hook(network):
    network.feature_extractor.body["fine"].register_forward_hook(lambda _module, _inputs, output: 0.5 * output)


@pytest.mark.parametrize("change", [replace_an_activation, assign_a_forward, add_a_hook])
def test_a_users_change_to_the_built_in_network_is_not_bypassed(network, change):
    images = torch.rand(1, 1, 16, 16, 16)
    assert isinstance(Detector(network).fast_network, SlabbedCompact)
    before = network(images)
    change(network)
    assert (network(images) - before).abs().max() > 0.01
    torch.testing.assert_close(Detector(network).fast_network(images), network(images), atol=2e-4, rtol=0)

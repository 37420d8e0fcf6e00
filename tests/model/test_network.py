from dataclasses import replace

import pytest
import torch

from benchmarks import stock
from lungdet.model.heads import Predictions
from lungdet.model.network import RetinaNet, folded
from lungdet.model.recipe import RECIPES
from lungdet.model.weights import load_network
from tests.running import SHIPPED


def test_resnet50_has_the_zoos_entries():
    ours, theirs = RetinaNet(RECIPES["resnet50"]), stock.zoo_network()
    shapes = [{name: value.shape for name, value in network.state_dict().items()} for network in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert (len(shapes[0]), sum(p.numel() for p in ours.parameters())) == (190, 20_902_741)


def test_no_convolution_of_compact_sees_a_large_value_whatever_the_weights():
    network, largest = RetinaNet(RECIPES["compact"]).eval().requires_grad_(False), []
    for parameter in network.parameters():
        parameter.normal_(0, 100)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv3d):
            module.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max()))
    network(torch.rand(1, 1, 24, 24, 24))
    assert 6 <= max(largest) <= 18


def test_folding_changes_nothing_and_leaves_the_original_alone():
    network, images = load_network(SHIPPED).eval(), torch.rand(1, 1, 32, 24, 16)
    copy = folded(network)
    assert not any(isinstance(module, torch.nn.BatchNorm3d) for module in copy.modules())
    assert any(isinstance(module, torch.nn.BatchNorm3d) for module in network.modules())
    torch.testing.assert_close(copy(images), network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("classes", [("a",), ("a", "b", "c")])
def test_the_heads_pass_nan_on_and_say_which_anchors_have_it(classes):
    network = RetinaNet(replace(RECIPES["compact"], classes=classes)).requires_grad_(False)
    network.classification_head.cls_logits.bias[len(classes)] = torch.nan  # the second anchor's first class
    network.regression_head.bbox_reg.bias[17] = torch.inf  # the third anchor's depth
    predictions = Predictions.of(network(torch.rand(2, 1, 16, 16, 16)), network.recipe.grids((16, 16, 16)))
    fine, coarse = predictions.nonfinite()
    assert predictions.logits.shape == (2, 3 * (64 + 8), len(classes))
    assert fine.tolist() == [[False, True, True] * 64] * 2
    assert coarse.tolist() == [[False, True, True] * 8] * 2

from dataclasses import replace

import pytest
import torch

from benchmarks import stock
from lungdet.detector.architectures import ARCHITECTURES
from lungdet.detector.dry_run import as_list, default_anchors, dry_run, strides_of
from lungdet.detector.heads import Predictions
from lungdet.detector.network import RetinaNet, inference_copy
from lungdet.detector.weights import load_network
from tests import custom_parts
from tests.running import SHIPPED


def test_resnet50_has_the_zoos_entries():
    ours, theirs = RetinaNet(ARCHITECTURES["resnet50"].recipe), stock.zoo_network()
    shapes = [{name: value.shape for name, value in network.state_dict().items()} for network in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert (len(shapes[0]), sum(p.numel() for p in ours.parameters())) == (190, 20_902_741)


def test_no_convolution_of_compact_sees_a_large_value_whatever_the_weights():
    network, largest = RetinaNet(ARCHITECTURES["compact"].recipe).eval().requires_grad_(False), []
    for parameter in network.parameters():
        parameter.normal_(0, 100)
    for module in network.modules():
        if isinstance(module, torch.nn.Conv3d):
            module.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].abs().max()))
    network(torch.rand(1, 1, 24, 24, 24))
    assert 6 <= max(largest) <= 18


def test_folding_changes_nothing_and_leaves_the_original_alone():
    network, images = load_network(SHIPPED).eval(), torch.rand(1, 1, 32, 24, 16)
    copy = inference_copy(network)
    assert not any(isinstance(module, torch.nn.BatchNorm3d) for module in copy.modules())
    assert any(isinstance(module, torch.nn.BatchNorm3d) for module in network.modules())
    torch.testing.assert_close(copy(images), network(images), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("classes", [("a",), ("a", "b", "c")])
def test_the_heads_pass_nan_on_and_say_which_anchors_have_it(classes):
    network = RetinaNet(replace(ARCHITECTURES["compact"].recipe, classes=classes)).requires_grad_(False)
    network.classification_head.cls_logits.bias[len(classes)] = torch.nan  # the second anchor's first class
    network.regression_head.bbox_reg.bias[17] = torch.inf  # the third anchor's depth
    predictions = Predictions.of(network(torch.rand(2, 1, 16, 16, 16)), network.recipe.grids((16, 16, 16)))
    fine, coarse = predictions.nonfinite()
    assert predictions.logits.shape == (2, 3 * (64 + 8), len(classes))
    assert fine.tolist() == [[False, True, True] * 64] * 2
    assert coarse.tolist() == [[False, True, True] * 8] * 2


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_declares_what_a_dry_run_finds_and_folds_without_a_change(name):
    network, images = RetinaNet(ARCHITECTURES[name].recipe), torch.rand(2, 1, 32, 32, 16)
    maps = as_list(dry_run(network.feature_extractor, name))
    assert strides_of(maps, name) == network.recipe.strides
    assert {level.shape[1] for level in maps} == {network.feature_extractor.out_channels}
    with torch.no_grad():
        network(images)  # so that there are statistics to fold
        torch.testing.assert_close(inference_copy(network)(images), network.eval()(images), atol=1e-4, rtol=1e-4)


def test_a_pre_activation_block_is_not_folded():
    network, images = (
        RetinaNet(ARCHITECTURES["compact"].recipe, custom_parts.PreActivation()),
        torch.rand(2, 1, 16, 16, 16),
    )
    with torch.no_grad():
        network(images)
        assert torch.equal(inference_copy(network)(images), network.eval()(images))


def test_a_dry_run_finds_unequal_channels_other_strides_and_a_deeper_path():
    network = RetinaNet(ARCHITECTURES["compact"].recipe, custom_parts.SmallUNet())
    assert (network.recipe.strides, network.recipe.multiple) == (((2, 2, 2), (4, 4, 4)), (8, 8, 8))
    assert network(torch.rand(1, 1, 8, 16, 24)).shape == (1, 21, 4 * 8 * 12 + 2 * 4 * 6)


def test_default_anchors_are_cubes_in_millimetres_from_the_stride_on():
    fine, coarse = default_anchors([(4, 4, 2), (16, 16, 8)], (1, 1, 2), 3)
    assert fine == ((4, 4, 2), (6, 6, 3), (9, 9, 4.5))
    assert coarse == ((16, 16, 8), (24, 24, 12), (36, 36, 18))
    assert default_anchors([(7, 7, 7)], (1, 1, 1), 3) == (((7, 7, 7), (14, 14, 14), (28, 28, 28)),)

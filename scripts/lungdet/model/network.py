"""The 3D RetinaNet."""

import copy
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from lungdet.model.backbones import CompactFeatures, ResNet50Features
from lungdet.model.heads import BoxHead, ClassificationHead, compact_tower, zoo_tower
from lungdet.model.recipe import Recipe

RECIPE_KEY = "lungdet_recipe"  # the one entry of a weights file that is not the network's own


class RetinaNet(nn.Module):
    """Takes (B, 1, X, Y, Z) images prepared as `recipe` says, and returns (B, anchors * (classes + 6), cells).

    The cells of all levels follow each other, finest first. The channels hold the logits, then the box offsets.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.origin: dict[str, object] = {}  # which file the weights came from, for the results to record
        compact = recipe.architecture == "compact"
        self.feature_extractor = CompactFeatures() if compact else ResNet50Features()
        tower, kernel = (compact_tower, 1) if compact else (zoo_tower, 3)
        channels, anchors = self.feature_extractor.channels, len(recipe.anchors[0])
        self.classification_head = ClassificationHead(tower(channels), channels, anchors * len(recipe.classes), kernel)
        self.regression_head = BoxHead(tower(channels), channels, anchors * 6, kernel)
        self.to(memory_format=torch.channels_last_3d)  # type: ignore[call-overload]
        self.register_load_state_dict_pre_hook(_pass_over_recipe)

    def forward(self, images: Tensor) -> Tensor:
        levels = [
            torch.cat([self.classification_head(features), self.regression_head(features)], dim=1).flatten(2)
            for features in self.feature_extractor(images)
        ]
        return torch.cat(levels, dim=2)


def _pass_over_recipe(_module: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """MONAI's exporters load a weights file strictly."""
    state.pop(prefix + RECIPE_KEY, None)


def folded(network: RetinaNet) -> RetinaNet:
    """A copy for inference, with each BatchNorm folded into the convolution before it."""
    network = copy.deepcopy(network).eval().requires_grad_(False)
    for parent in list(network.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv3d) and isinstance(norm, nn.BatchNorm3d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return network


def nonfinite_entries(state: dict[str, Tensor]) -> list[str]:
    """The names in a state dict that hold NaN or infinity."""
    return [name for name, value in state.items() if (value * 0).sum().isnan()]  # faster than isfinite

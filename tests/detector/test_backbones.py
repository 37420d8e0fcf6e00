import torch

from lungdet.detector.backbones import ResNet50Features


def monais_pyramid(features, images):
    stages = {}
    for name, module in features.body.items():
        images = stages[name] = module(images)
    return list(features.fpn({name: stages[name] for name in ("layer1", "layer2")}).values())


def test_resnet50_gives_exactly_the_maps_and_gradients_of_monais_pyramid_and_can_be_scripted():
    features, images = ResNet50Features(), torch.rand(2, 1, 16, 16, 8, requires_grad=True)
    ours, theirs = features(images), monais_pyramid(features, images)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)
    gradients = [torch.autograd.grad(sum(level.square().sum() for level in maps), images) for maps in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)
    torch.testing.assert_close(torch.jit.script(features)(images), theirs)

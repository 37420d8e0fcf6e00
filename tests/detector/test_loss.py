import math

import pytest
import torch

from benchmarks import stock
from lungdet.detector.architectures import ARCHITECTURES
from lungdet.detector.heads import Predictions
from lungdet.detector.loss import DetectionLoss, Targets
from lungdet.ops import AnchorGrid

SHAPE = (48, 32, 32)
NODULE = torch.tensor([[9.3, 9.1, 10.2, 16.4, 17.7, 15.3]])
NONE = torch.zeros(0, 6)


def predictions(architecture):
    grids = ARCHITECTURES[architecture].recipe.grids(SHAPE)
    anchors = torch.cat([grid.boxes() for grid in grids])
    generator = torch.Generator().manual_seed(0)
    logits, deltas = (torch.randn(1, len(anchors), n, generator=generator).requires_grad_() for n in (1, 6))
    return Predictions(logits, deltas, grids), anchors


def targets(boxes=NODULE, ignored=NONE, valid_to=48):
    valid = (torch.arange(48) < valid_to)[:, None, None].expand(SHAPE)
    return [Targets(boxes, torch.zeros(len(boxes), dtype=torch.long), ignored, valid)]


@pytest.mark.parametrize("sampling", ["focal", "zoo"])
@pytest.mark.parametrize("keys", [{"valid_to": 28}, {"ignored": torch.tensor([[28.0, -1, -1, 50, 50, 50]])}])
def test_padding_and_excluded_findings_are_not_trained_on(sampling, keys):
    output, anchors = predictions("compact")
    torch.manual_seed(0)  # the zoo's sampling is random
    beyond = (anchors[:, 0] + anchors[:, 3]) / 2 >= 28
    for given, trained in ((targets(), True), (targets(**keys), False)):
        (gradient,) = torch.autograd.grad(sum(DetectionLoss(sampling=sampling)(output, given).values()), output.logits)
        assert bool(gradient[0, beyond].any()) == trained
        assert (gradient < 0).any()


def test_the_negatives_are_the_hardest():
    output, _ = predictions("compact")
    losses = DetectionLoss()(output, targets(NONE))
    sum(losses.values()).backward()
    used = output.logits.grad != 0
    assert output.logits[used].min() > output.logits[~used].max()
    assert losses["box"] == 0


def test_the_zoos_loss_equals_monais_where_sampling_leaves_no_choice():
    output, anchors = predictions("resnet50")
    output = Predictions(torch.full_like(output.logits, -1.3), output.deltas, output.grids)
    heads, target = {"classification": output.logits, "box_regression": output.deltas}, targets()[0]
    detector = stock.zoo_detector(stock.zoo_network())
    labels = [{"box": target.boxes, "label": target.labels}]
    expected = detector.compute_loss(heads, labels, [anchors], [len(grid) // 3 for grid in output.grids])
    losses = DetectionLoss(sampling="zoo")(output, [target])
    assert losses["classification"].item() == pytest.approx(expected["classification"].item(), rel=1e-5)
    assert losses["box"].item() == pytest.approx(expected["box_regression"].item(), rel=1e-5)


def test_the_default_loss_equals_a_calculation_by_hand():
    row = [AnchorGrid((6, 1, 1), (4, 4, 4), ((4, 4, 4),))]  # anchors from -2 to 2, 2 to 6, ... along x
    logits, deltas = torch.tensor([0.5, 1.0, -0.3, 2.0, -1.0, 0.2]).view(1, 6, 1), torch.zeros(1, 6, 6)
    boxes = torch.tensor([[3.5, -2, -2, 7.5, 2, 2], [18, -2, -2, 22, 2, 2]])
    target = Targets(boxes, torch.zeros(2, dtype=torch.long), NONE, torch.ones(24, 4, 4, dtype=torch.bool))
    losses = DetectionLoss(hard_negatives=2)(Predictions(logits, deltas, row), [target])

    # Anchors 1 and 5 are positive. Anchor 2 has an IoU of 3/13 with the first box, over 0.3 of anchor 1's 5/11, so it
    # learns the box but no score. Of the negatives 0, 3 and 4, the hardest two are 3 and 0.
    def score(logit):
        return 1 / (1 + math.exp(-logit))

    positives = -math.log(score(1.0)) - math.log(score(0.2))
    negatives = sum(-(score(logit) ** 2) * math.log(1 - score(logit)) for logit in (2.0, 0.5))
    assert losses["classification"].item() == pytest.approx((positives + negatives) / 2)
    # The first box's centre is 1.5 from anchor 1's and 2.5 from anchor 2's. Smooth L1 takes off half of 1/9.
    assert losses["box"].item() == pytest.approx(((1.5 / 4 - 1 / 18) + (2.5 / 4 - 1 / 18)) / 2 / 3)


def test_a_stock_classification_loss_gets_the_selected_anchors():
    output, _ = predictions("compact")
    loss = DetectionLoss(hard_negatives=5, classification_loss=torch.nn.MSELoss())(output, targets(NONE))
    assert loss["classification"].item() == pytest.approx(output.logits.flatten().topk(5).values.square().mean().item())


@pytest.mark.parametrize("matcher", ["atss", "hungarian"])
def test_the_patches_of_a_batch_do_not_affect_each_other(matcher):
    output, _ = predictions("compact")
    excluded = torch.tensor([[28.0, -1, -1, 50, 50, 50]])
    patches = (
        targets(torch.cat([NODULE + 9, NODULE])) + targets(NODULE + 3, excluded) + targets(NODULE + 1, valid_to=28)
    )
    loss = DetectionLoss(matcher=matcher)
    alone = [torch.autograd.grad(loss(output, [one])["classification"], output.logits)[0] for one in patches]
    batch = Predictions(output.logits.expand(3, -1, -1), output.deltas.expand(3, -1, -1), output.grids)
    (together,) = torch.autograd.grad(loss(batch, patches)["classification"], batch.logits)
    torch.testing.assert_close(together, torch.cat(alone) * torch.tensor([2, 1, 1])[:, None, None] / 4)  # by nodules

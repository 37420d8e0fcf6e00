import pytest
import torch

from benchmarks import stock
from lungdet.model.heads import Predictions
from lungdet.model.loss import DetectionLoss, Targets
from lungdet.model.recipe import RECIPES

SHAPE = (48, 32, 32)
NODULE = torch.tensor([[9.3, 9.1, 10.2, 16.4, 17.7, 15.3]])
NONE = torch.zeros(0, 6)


def predictions(architecture):
    grids = RECIPES[architecture].grids(SHAPE)
    anchors = torch.cat([grid.boxes() for grid in grids])
    generator = torch.Generator().manual_seed(0)
    logits, deltas = (torch.randn(1, len(anchors), n, generator=generator).requires_grad_() for n in (1, 6))
    return Predictions(logits, deltas, grids), anchors


def targets(boxes=NODULE, ignored=NONE, valid_to=48):
    valid = (torch.arange(48) < valid_to)[:, None, None].expand(SHAPE)
    return [Targets(boxes, torch.zeros(len(boxes), dtype=torch.long), ignored, valid)]


@pytest.mark.parametrize("zoo_sampling", [False, True])
@pytest.mark.parametrize("keys", [{"valid_to": 28}, {"ignored": torch.tensor([[28.0, -1, -1, 50, 50, 50]])}])
def test_padding_and_excluded_findings_are_not_trained_on(zoo_sampling, keys):
    output, anchors = predictions("compact")
    beyond = (anchors[:, 0] + anchors[:, 3]) / 2 >= 28
    for given, trained in ((targets(), True), (targets(**keys), False)):
        (gradient,) = torch.autograd.grad(
            sum(DetectionLoss(zoo_sampling=zoo_sampling)(output, given).values()), output.logits
        )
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
    losses = DetectionLoss(zoo_sampling=True)(output, [target])
    assert losses["classification"].item() == pytest.approx(expected["classification"].item(), rel=1e-5)
    assert losses["box"].item() == pytest.approx(expected["box_regression"].item(), rel=1e-5)

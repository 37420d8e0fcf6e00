"""Our handler, heads and matchers in MONAI's own trainer and detector."""

import copy
import json
import math
import traceback

import pytest
import torch
from ignite.engine import Events
from monai.bundle import ConfigParser
from monai.engines import IterationEvents, SupervisedTrainer

import lungdet
from benchmarks import stock
from benchmarks.plain_loop import small_detector
from tests.running import documented_overlay, identical


def stock_trainer(poisoned, scaler, steps=4, **handler):
    """Returns the trainer, and a list whose item n will be its state after step n."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.AdamW(network.parameters())
    data = [{"image": torch.randn(5, 3), "label": torch.randn(5, 1)} for _ in range(steps)]
    for step in poisoned:
        data[step - 1]["image"][0, 0] = math.nan
    handlers = [lungdet.SkipStepHandler(**handler)]
    trainer = SupervisedTrainer("cpu", 1, data, network, optimizer, torch.nn.MSELoss(), train_handlers=handlers)
    if scaler:  # MONAI's own is for CUDA alone

        @trainer.on(Events.STARTED)
        def use_scaler():
            trainer.amp, trainer.scaler = True, scaler

    def state():
        return copy.deepcopy((dict(network.state_dict()), optimizer.state_dict()))

    states = [state()]
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: states.append(state()))
    return trainer, states


@pytest.mark.parametrize("scaled", [False, True])
def test_a_nan_batch_changes_nothing_in_a_stock_trainer(scaled):
    scaler = torch.amp.GradScaler("cpu", init_scale=64) if scaled else None
    trainer, states = stock_trainer([2], scaler)
    trainer.run()
    assert [identical(states[n - 1], states[n]) for n in (1, 2, 3, 4)] == [False, True, False, False]
    assert scaler is None or scaler.get_scale() == 64


@pytest.mark.parametrize("scaled", [False, True])
def test_endless_nans_stop_a_stock_trainer(scaled):
    trainer, _ = stock_trainer(range(2, 10), torch.amp.GradScaler("cpu") if scaled else None, steps=9, patience=3)
    with pytest.raises(lungdet.LungdetError, match="3 of the last 4 steps failed"):
        trainer.run()


def test_the_scale_of_a_stock_trainer_stops_at_its_floor():
    scaler = torch.amp.GradScaler("cpu", init_scale=16)
    trainer, _ = stock_trainer([], scaler, steps=9, patience=9, min_loss_scale=2)
    trainer.network[0].weight.register_hook(lambda gradient: gradient * math.inf)
    trainer.run()
    assert scaler.get_scale() == 2


class DetectorTrainer(SupervisedTrainer):
    """As in the zoo bundle, the detector computes the loss."""

    def __init__(self, detector, transform, train_handlers):
        box = {"box": torch.tensor([[9.0, 9, 5, 17, 17, 11]]), "label": torch.zeros(1, dtype=torch.long)}
        patches = [transform({"image": torch.rand(1, 40, 40, 20), **box})[0] for _ in range(3)]
        data = [(one["image"].as_tensor(), {name: one[name] for name in box}) for one in patches]
        data[1][0][0, 8, 8, 8] = math.nan
        optimizer = torch.optim.SGD(detector.parameters(), 1e-3, momentum=0.9)
        super().__init__("cpu", 1, data, detector, optimizer, None, train_handlers=train_handlers, decollate=False)

    def _iteration(self, engine, batch):
        self.optimizer.zero_grad()
        self.state.output = {"loss": sum(self.network.train()([batch[0]], [batch[1]]).values())}
        self.state.output["loss"].backward()
        self.fire_event(IterationEvents.BACKWARD_COMPLETED)
        self.optimizer.step()
        return self.state.output


def test_the_documented_overlay_stops_the_nan_abort_of_a_bundle_with_the_zoos_ids(tmp_path, caplog):
    trainer = {"_target_": f"{__name__}.DetectorTrainer", "_requires_": "@detector_ops", "detector": "@detector"}
    trainer |= {"transform": "@train#preprocessing", "train_handlers": "@train#handlers"}
    boxes = {"image_keys": "image", "box_keys": "box", "label_keys": "label"}
    crop = {"_target_": "RandCropBoxByPosNegLabeld", "spatial_size": [32, 32, 16], "neg": 0, **boxes}
    zoom = {"_target_": "RandZoomBoxd", "box_ref_image_keys": "image", "padding_mode": "constant", **boxes}
    shrinking = {"prob": 1, "min_zoom": 0.7, "max_zoom": 0.9}  # the key fails only where the image is padded
    zoom |= shrinking
    preprocessing = {"_target_": "Compose", "transforms": "@train#random_transforms"}
    config = {
        "detector": {"_target_": "benchmarks.plain_loop.small_detector"},
        "detector_ops": ["$@detector.set_atss_matcher(num_candidates=4, center_in_gt=False)"],
        "train": {
            "random_transforms": [crop, zoom],
            "preprocessing": preprocessing,
            "handlers": [],
            "trainer": trainer,
        },
    }
    (zoo := tmp_path / "train.json").write_text(json.dumps(config))
    with pytest.raises(RuntimeError) as refused:
        ConfigParser(config).get_parsed_content("train#trainer").run()
    assert "label_keys" in "".join(traceback.format_exception(refused.value.__cause__))
    del zoom["label_keys"]
    with pytest.raises(ValueError, match="NaN or Inf"):
        ConfigParser(config).get_parsed_content("train#trainer").run()

    files = [zoo, documented_overlay("zoo.md", "nan_tolerant", tmp_path)]
    parser = ConfigParser(ConfigParser.load_config_files(files))
    parser["train#random_transforms#1"] |= shrinking
    trainer, states = parser.get_parsed_content("train#trainer"), []
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: states.append(copy.deepcopy(trainer.network.state_dict()))
    )
    trainer.run()
    assert [identical(states[n - 1], states[n]) for n in (1, 2)] == [True, False]
    assert all(value.isfinite().all() for value in states[-1].values())
    assert states[0].keys() == small_detector().state_dict().keys()
    with torch.no_grad():
        assert len(trainer.network.eval()([torch.full((1, 32, 32, 16), math.nan)])[0]["box"]) == 0
    assert "it does not mean no nodules" in caplog.text


def anchors_of(shape):
    maps = [
        torch.zeros(1, 1, *(side // (step * scale) for side, step in zip(shape, (4, 4, 2), strict=True)))
        for scale in (1, 2, 4)
    ]
    generator = stock.AnchorGeneratorWithAnchorShape([1, 2, 4], [[6, 8, 4], [8, 6, 5], [10, 10, 6]])
    return generator(torch.zeros(1, 1, *shape), maps)[0], [level.numel() for level in maps]


def test_our_atss_gives_monais_float32_matches_even_from_bf16_anchors():
    anchors, cells = anchors_of((320, 32, 16))
    boxes = torch.tensor([[301.3, 9.2, 5.1, 308.2, 16.4, 9.9], [20.2, 8.7, 2.3, 35.1, 21.9, 12.4]])
    expected = small_detector().proposal_matcher(boxes, anchors, cells, 3)[1]
    assert set(expected.tolist()) == {-1, 0, 1}
    for dtype in (torch.float32, torch.bfloat16):
        assert torch.equal(lungdet.ATSSMatcher()(boxes, anchors.to(dtype), cells, 3)[1], expected)


def test_our_hungarian_matcher_gives_each_box_its_best_anchor_in_monais_detector():
    detector, (anchors, cells) = small_detector(), anchors_of((32, 32, 16))
    detector.proposal_matcher = lungdet.HungarianMatcher()
    (matches,) = detector.compute_anchor_matched_idxs([anchors], [{"box": anchors[[700, 90]] + 0.1}], cells)
    assert {index: matches[index].item() for index in (matches >= 0).nonzero()[:, 0].tolist()} == {700: 0, 90: 1}

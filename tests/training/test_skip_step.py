import math

import pytest
import torch
from ignite.engine import Events
from monai.engines import IterationEvents

from benchmarks.sabotage import overlay
from lungdet.errors import LungdetError
from lungdet.training.handlers import skip_step
from tests.running import build_trainer, events, identical, run

pytestmark = pytest.mark.usefixtures("blank_charts")
FIRST_LAYER = "feature_extractor.body.fine.0.0"
# fp16 convolutions are very slow on a CPU.
FP16 = {"precision": "fp16", "patch_size": [24, 16, 16], "val_share": 0, "epochs": 1}


def states_of(trainer):
    """Item n will be the training state after step n."""
    states = [trainer.optimization.state_dict()]
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: states.append(trainer.optimization.state_dict()))
    return states


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(
    ("fault", "cause", "layer"),
    [("nan_input", "forward", "input"), ("infinite_input", "forward", "input"), ("nan_gradient", "gradient", None)],
)
def test_a_skipped_step_changes_nothing(tiny, tmp_path, precision, fault, cause, layer):
    trainer = build_trainer(tiny | FP16, overlay(tmp_path, fault, [3]), precision=precision, min_loss_scale=8)
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=8, enabled=precision == "fp16")
    states = states_of(trainer)
    trainer.run()
    assert [identical(states[n - 1], states[n]) for n in (2, 3, 4)] == [False, True, False]
    (event,) = events(tmp_path / "eval", "skipped_step")
    assert (event["step"], event["cause"], event["layer"]) == (3, cause, layer or f"{FIRST_LAYER}.weight")
    assert event["scans"] == trainer.dataset[2].scan_ids


def test_a_nonfinite_loss_is_told_from_a_nonfinite_forward_pass(tiny, tmp_path):
    trainer = build_trainer(tiny)

    @trainer.on(IterationEvents.LOSS_COMPLETED)
    def spoil():
        if trainer.state.iteration == 2:
            trainer.state.output["loss"] = trainer.state.output["loss"] + math.inf  # its gradients stay finite

    trainer.run()
    assert [(event["step"], event["cause"]) for event in events(tmp_path / "eval", "skipped_step")] == [(2, "loss")]


def test_one_nonfinite_anchor_that_the_loss_never_reads_still_skips_the_step(tiny, tmp_path):
    trainer = build_trainer(tiny)

    def spoil(_module, _inputs, output):
        if trainer.state.iteration == 2:
            output.data[0, -1, -1] = math.inf

    trainer.network.register_forward_hook(spoil)
    trainer.loss_function._box_loss = lambda deltas, *_: deltas[:0].sum()
    trainer.run()
    (event,) = events(tmp_path / "eval", "skipped_step")
    assert (event["cause"], event["nonfinite_anchors"]) == ("forward", [0, 1])


def test_a_real_overflow_of_scaled_gradients_is_only_the_search_for_a_scale(tiny, tmp_path):
    trainer = build_trainer(tiny | FP16, steps_per_epoch=14, skip_patience=2)
    trainer.scaler = torch.amp.GradScaler("cpu", init_scale=2**22)
    states = states_of(trainer)
    trainer.run()
    searches = events(tmp_path / "eval", "loss_scale_search")
    assert len(searches) > 2
    assert trainer.scaler.get_scale() == 2**22 / 2 ** len(searches)
    assert all(identical(states[event["step"] - 1], states[event["step"]]) for event in searches)
    assert (trainer.optimization.precision, trainer.optimization.steps) == ("fp16", 14 - len(searches))


def test_the_scale_stops_at_its_floor_and_the_precision_widens_instead(tiny, tmp_path):
    trainer = build_trainer(tiny | FP16, steps_per_epoch=12, skip_patience=2, min_loss_scale=3e6)
    trainer.scaler = scaler = torch.amp.GradScaler("cpu", init_scale=2**22)
    trainer.run()
    kinds = [event["kind"] for event in events(tmp_path / "eval") if "step" in event]
    assert kinds == ["loss_scale_search", "skipped_step", "skipped_step", "precision_widened"]
    assert scaler.get_scale() == 3e6


def test_a_real_overflow_in_the_forward_pass_is_located_and_cured_by_wider_precision(tiny, tmp_path):
    trainer = build_trainer(tiny | FP16, overlay(tmp_path, "large_weights", [1]), steps_per_epoch=9, skip_patience=3)
    scaler = trainer.scaler
    trainer.run()
    skipped = events(tmp_path / "eval", "skipped_step")
    assert [(event["cause"], event["layer"]) for event in skipped] == [("forward", FIRST_LAYER)] * 3
    assert scaler.get_scale() == 2**16  # it was not to blame
    assert trainer.optimization.precision != "fp16"
    assert trainer.optimization.steps == 6


@pytest.mark.parametrize("fault", ["nan_weights", "nan_statistics"])
def test_lasting_damage_is_rolled_back_at_a_lower_rate(tiny, tmp_path, fault):
    trainer = build_trainer(tiny, overlay(tmp_path, fault, [6]), epochs=3, skip_patience=2)
    states = states_of(trainer)
    trainer.run()
    assert [event["step"] for event in events(tmp_path / "eval", "rollback")] == [7]
    assert identical(states[7], states[4] | {"factor": 0.1})
    assert all(value.isfinite().all() for value in torch.load(tmp_path / "models/model.pt").values())


def test_endless_faults_escalate_in_order_and_end_as_a_failure(tiny, tmp_path):
    preset = overlay(tmp_path, "nan_input", range(5, 99))
    with pytest.raises(SystemExit, match=r"no longer learns.*non-finite forward, first at input"):
        run("train", tiny, preset=preset, precision="bf16", epochs=9, skip_patience=3, max_rollbacks=1)
    kinds = [event["kind"] for event in events(tmp_path / "eval") if event["kind"] != "skipped_step"]
    assert kinds[-3:] == ["precision_widened", "rollback", "stopped"]
    assert (tmp_path / "eval/report.html").exists()
    assert not (tmp_path / "models/model.pt").exists()


def test_a_run_that_ends_before_its_patience_does_is_no_success_either(tiny, tmp_path):
    with pytest.raises(LungdetError, match="only 1 of 8 steps"):
        build_trainer(tiny, overlay(tmp_path, "nan_input", range(2, 9))).run()


def test_a_network_that_dies_without_a_nan_is_rolled_back(tiny, tmp_path):
    build_trainer(tiny, overlay(tmp_path, "dead_weights", [5]), epochs=3, average_decay=0).run()
    (event,) = events(tmp_path / "eval", "rollback")
    assert "constant or saturated" in event["message"]


def test_a_diverging_rate_is_no_success(tiny):
    with pytest.raises(LungdetError, match=r"no longer learns: the loss has diverged"):
        build_trainer(tiny, learning_rate=30, max_rollbacks=0).run()


def test_healthy_steps_never_look_for_a_layer(tiny, monkeypatch):
    monkeypatch.delattr(skip_step, "first_nonfinite_layer")
    trainer = build_trainer(tiny)
    trainer.run()
    assert trainer.optimization.steps == 8

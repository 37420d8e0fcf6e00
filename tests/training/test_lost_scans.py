import pytest

from lungdet.errors import LungdetError
from tests.running import build_trainer, events


def trainer_that_loses(count, keys):
    trainer = build_trainer(keys, val_share=0, insertion=False, epochs=1, steps_per_epoch=8)
    prepared = trainer.dataset.prepared

    def read(index):
        if index < count:
            raise LungdetError(f"Scan {index} is gone.")
        return prepared(index)

    trainer.dataset.prepared = read
    return trainer


def test_a_scan_that_becomes_unreadable_is_logged_once_and_training_goes_on(tiny, tmp_path):
    trainer = trainer_that_loses(1, tiny)
    trainer.run()
    assert trainer.optimization.steps == 8
    assert [event["message"] for event in events(tmp_path / "eval", "unreadable_scan")] == ["Scan 0 is gone."]


def test_training_stops_when_most_scans_are_lost(tiny):
    with pytest.raises(LungdetError, match="most scans can no longer be read"):
        trainer_that_loses(4, tiny).run()

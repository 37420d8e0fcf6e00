import pytest

from lungdet.anatomy import reading
from lungdet.anatomy.plausibility import Assessment


@pytest.fixture
def without_plausibility(monkeypatch):
    """For tests of reading alone: `chest()` has no anatomy."""
    monkeypatch.setattr(reading, "check_plausibility", lambda *_: Assessment([], None))

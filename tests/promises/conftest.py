import pytest

from trioagent.testing.races import _play, _search


@pytest.fixture
def _first_failure(monkeypatch):
    """Have `explore` stop at the first failure, for a test that asks only which promise broke.

    Shrinking takes as many plays as finding does, and tests/testing/test_explore.py tests it. Some
    planted faults also make a run endless, long after they have broken their promise.
    """
    monkeypatch.setattr(_search, "_MAX_SHRINKS", 0)
    monkeypatch.setattr(_play, "MAX_STEPS", 2000)

import pytest

from trioagent.models.wire import _retries


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(_retries, "FIRST_BACKOFF", 0.001)

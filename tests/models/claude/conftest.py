import pytest

from trioagent.anthropic import _api
from trioagent.models.wire import _retries


@pytest.fixture(autouse=True)
def _isolate(monkeypatch):
    monkeypatch.setattr(_api, "DEFAULT_BASE_URL", "no default in tests")
    monkeypatch.setattr(_retries, "FIRST_BACKOFF", 0.001)
    # Loading a bundle of certificates would take most of each test's time.
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)

import pytest

from trioagent.models.wire import _retries


@pytest.fixture(autouse=True)
def _short_backoff(monkeypatch):
    monkeypatch.setattr(_retries, "FIRST_BACKOFF", 0.001)


@pytest.fixture(autouse=True)
def _no_certificates(monkeypatch, tmp_path):
    """Loading them takes most of the time of a test, and none of these uses TLS."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))

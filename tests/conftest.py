import gc
import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.basics import Gate, scripted
from trioagent import MemoryStore, SQLiteStore
from trioagent.testing import call

# The tests start hundreds of interpreters, and each would compile every module anew.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    os.environ["PYTHONPYCACHEPREFIX"] = str(Path(__file__).parents[1] / ".pytest_cache" / "pyc")

# A shell's background job ignores Ctrl-C, and the tests that send one would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Or Google's and LiteLLM's libraries reach for the network.
os.environ.update(NO_GCE_CHECK="true", LITELLM_LOCAL_MODEL_COST_MAP="True")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=300,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.register_profile(
    "long", parent=settings.get_profile("quick"), derandomize=False, max_examples=20_000
)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector off the libraries that the tests import, which are huge."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _no_real_model(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for name in ("API_KEY", "AUTH_TOKEN", "BASE_URL", "CUSTOM_HEADERS"):
        monkeypatch.delenv(f"ANTHROPIC_{name}", raising=False)
    monkeypatch.setenv("no_proxy", f"127.0.0.1,localhost,{os.environ.get('no_proxy', '')}")


@pytest.fixture(autouse=True)
def _own_imports(monkeypatch, tmp_path_factory):
    """Forget the apps and examples that a test imports, as others have the same names."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    before = set(sys.modules)
    yield
    folders = (str(tmp_path_factory.getbasetemp()), str(Path(__file__).parents[1] / "examples"))

    def is_an_app(module):
        spec = getattr(module, "__spec__", None)
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        return any(place.startswith(folders) for place in places)

    for name in [name for name in set(sys.modules) - before if is_an_app(sys.modules[name])]:
        del sys.modules[name]


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "my runs.db")


@pytest.fixture(params=["trio-asyncio"] * (sys.version_info < (3, 14)) + ["thread"])
def loop_kind(request, monkeypatch):
    """Each loop behind the bridge, for this process and those that it starts."""
    monkeypatch.setenv("TRIOAGENT_ASYNCIO_LOOP", request.param)
    return request.param


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def agent(gate):
    return scripted(call("gate"), "done", tools=[gate.tool])

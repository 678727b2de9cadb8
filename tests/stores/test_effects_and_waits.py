"""The engine's tests of effects and waits that take a store, again on PostgreSQL."""

import inspect

import pytest

from tests.engine import test_effects, test_failed_steps, test_undos, test_waits
from trioagent import PostgresStore

pytestmark = pytest.mark.slow


@pytest.fixture
def store(url):
    return PostgresStore(url)


for module in (test_effects, test_undos, test_waits, test_failed_steps):
    for name, test in vars(module).items():
        if name.startswith("test_") and "store" in inspect.signature(test).parameters:
            globals()[name] = test

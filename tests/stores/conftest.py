"""A PostgreSQL cluster for each file that needs one."""

import pytest

from tests.support.servers import postgres


@pytest.fixture(scope="module")
def cluster():
    yield from postgres.cluster_for_tests()


@pytest.fixture
def url(cluster):
    return cluster.emptied_database()

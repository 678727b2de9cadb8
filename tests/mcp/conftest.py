import pytest

from tests.mcp.rig import Desk


@pytest.fixture
def desk():
    with Desk() as desk:
        yield desk
        desk.shutdown()

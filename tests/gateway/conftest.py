import pytest

from support.gateway import http


@pytest.fixture
def api(server):
    with http(server) as connected:
        yield connected

import pytest
from support.parity import TRANSPORTS


@pytest.fixture(params=TRANSPORTS)
def transport(request, monkeypatch):
    """Runs a test once on each transport, which the ranks learn from the environment."""
    monkeypatch.setenv("SHARDWISE_TRANSPORT", request.param)
    return request.param

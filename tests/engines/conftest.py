import pytest

from tests.engines.harness import ScaledCluster


@pytest.fixture(autouse=True)
def token_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ALIQUOT_TOKEN_FILE", str(tmp_path / "token"))
    return tmp_path / "token"


@pytest.fixture
def cluster(token_file, tmp_path, monkeypatch):
    with ScaledCluster(tmp_path) as cluster:
        monkeypatch.setenv("ALIQUOT_ADDRESS", cluster.address)
        yield cluster

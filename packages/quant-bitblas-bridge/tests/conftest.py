import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Tests leave the user's cache alone. Naming one keeps their operators from run to run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "QUANT_BITBLAS_CACHE", os.environ.get("QUANT_BITBLAS_TEST_CACHE") or str(tmp_path_factory.mktemp("cache"))
        )
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty one, and no operators in the wheel."""
    monkeypatch.setenv("QUANT_BITBLAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("quant_bitblas_bridge._store.SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr("quant_bitblas_bridge._operators._loaded", {})
    return tmp_path / "cache"

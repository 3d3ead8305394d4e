import pytest


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    """The library with a cache of its own. Online, it reports even a local load to the hub."""
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    return datasets

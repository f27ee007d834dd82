import huggingface_hub
import pytest

from rnnhub.training.distillation import cache as teacher_cache
from rnnhub.training.distillation import comparison, data
from rnnhub.utils import cache


@pytest.fixture(autouse=True)
def isolated_offline_cache(tmp_path, monkeypatch):
    """Empty teacher and data caches for each test. Compiled kernels are still shared."""
    get_shared_directory = cache.get_cache_directory

    def get_isolated_directory(kind):
        (directory := tmp_path / "cache" / kind).mkdir(parents=True, exist_ok=True)
        return directory if kind in ("teacher", "data") else get_shared_directory(kind)

    for module in (cache, teacher_cache, data):
        monkeypatch.setattr(module, "get_cache_directory", get_isolated_directory)
    monkeypatch.setattr(comparison, "TIMED_SECONDS", 0)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

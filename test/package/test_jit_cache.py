import numba
import pytest

from depth_completion_ros.utils.jit import jit_compile


def double_value(x):
    return 2 * x


@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_corrupt_jit_cache_is_replaced(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    jit_compile(double_value)(1)
    (path,) = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(path.read_bytes()[:40])
    assert jit_compile(double_value)(4) == 8
    reloaded = jit_compile(double_value)
    assert reloaded(5) == 10 and reloaded.stats.cache_hits


def test_full_disk_skips_jit_cache(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", raise_disk_full)
    assert jit_compile(double_value)(4) == 8

"""The disk cache of compiled code: sharing between processes, reuse, and recovery from errors."""

import os
import sys

import pytest

from rnnhub.kernels.cpu import cache
from rnnhub.kernels.cpu.simd import NUMBA_CONFIG
from rnnhub.utils.cache import ENTRY_MARKER
from tests.corruption import zero_block
from tests.kernels import isolated

pytestmark = pytest.mark.slow

SOURCE = """\
from numba import cfunc

@cfunc("int64(int64)", cache=True)
def double(x):
    x += x
    return x
"""


@pytest.fixture
def cache_parent(tmp_path, monkeypatch):
    monkeypatch.setenv("RNNHUB_CACHE", str(tmp_path / "cache"))
    return tmp_path


def load_source():
    """Import `SOURCE` as a new process would, and return "read" for a cache hit or "compiled" for a miss."""
    module = cache.import_source(SOURCE)
    del sys.modules[module.__name__]
    assert module.double.ctypes(21) == 42
    return "read" if module.double.cache_hits else "compiled"


def test_import_source_compiles_once_per_processor(cache_parent, monkeypatch):
    assert [load_source(), load_source()] == ["compiled", "read"]
    monkeypatch.setattr(cache, "PROCESSOR", ("another", "processor", ""))
    assert [load_source(), load_source()] == ["compiled", "read"]


CORRUPTIONS = {
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-13]),  # for the source, exactly its last line
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "zeroed block": zero_block,
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("has_numba_cache_dir", [False, True], ids=["", "NUMBA_CACHE_DIR"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("pattern", ["kernel.py", ENTRY_MARKER, "*.nbc"])
def test_import_source_regenerates_corrupt_file(cache_parent, pattern, corruption, has_numba_cache_dir, monkeypatch):
    monkeypatch.setattr(NUMBA_CONFIG, "CACHE_DIR", str(cache_parent / "numba") if has_numba_cache_dir else "")
    load_source()
    (path,) = cache_parent.rglob(pattern)
    CORRUPTIONS[corruption](path)
    first, second = load_source(), load_source()
    assert second == "read"
    assert first == "compiled" or pattern != "*.nbc"


def test_import_source_verifies_lazily_compiled_signatures(cache_parent):
    source = "from numba import njit\n\n@njit(cache=True)\ndef double(x):\n    return x + x\n"

    def count_cache_hits():
        module = cache.import_source(source)
        del sys.modules[module.__name__]
        assert [repr(module.double(value)) for value in (21, 0.25)] == ["42", "0.5"]
        return module.double.stats.cache_hits.total()

    assert [count_cache_hits(), count_cache_hits()] == [0, 2]
    zero_block(next(cache_parent.rglob("*.nbc")))
    assert [count_cache_hits(), count_cache_hits()] == [1, 2]


def test_import_source_falls_back_for_unwritable_cache(cache_parent):
    (cache_parent / "cache").write_text("a file, where a directory is needed")
    load_source()
    assert load_source() == "read"  # from a temporary directory


def test_import_source_survives_full_disk(cache_parent, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    assert [load_source(), load_source()] == ["compiled", "compiled"]


def test_import_source_does_not_cache_failures(cache_parent):
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            cache.import_source("1 / 0")


def print_source_cache_status():
    print(load_source())


def print_layer_cache_status():
    from rnnhub.nn import Recurrent
    from tests.kernels.parity import assert_matches_reference

    assert_matches_reference(Recurrent("gru", 5, 7))
    kernels = [module for name, module in sys.modules.items() if name.startswith("rnnhub_kernel_")]
    functions = [getattr(module, "run_queue", None) or module.elementwise for module in kernels]
    print("read" if all(function.cache_hits for function in functions) else "compiled")


@pytest.mark.parametrize("print_status", [print_source_cache_status, print_layer_cache_status])
def test_cache_is_filled_by_concurrent_processes(cache_parent, print_status):
    processes = [isolated.start_isolated(print_status) for _ in range(3)]
    assert "compiled" in [isolated.finish_isolated(process) for process in processes]
    assert isolated.run_isolated(print_status) == "read"


def print_grad_fn_name():
    import torch

    from rnnhub.nn import Recurrent

    print(Recurrent("gru", 5, 7)(torch.randn(2, 4, 5))[0].grad_fn.name())


def test_layer_uses_reference_loop_without_numba_jit():
    assert isolated.run_isolated(print_grad_fn_name, NUMBA_DISABLE_JIT="1") == "CatBackward0"

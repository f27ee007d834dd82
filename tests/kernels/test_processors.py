"""The kernels as they are compiled for processors with narrower vectors."""

import sys
from pathlib import Path

import pytest

from rnnhub.kernels.cpu import simd
from tests.kernels import isolated

AVX2 = "+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+avx2,+fma"
VNNI = ",+avxvnni" if "+avxvnni" in simd.FEATURES else ""


def run_numerical_tests():
    files = [
        str(Path(__file__).with_name(f"test_{name}.py")) for name in ("dense", "functions", "int8", "layer", "memory")
    ]
    files.append(str(Path(__file__).parents[1] / "nn" / "test_decode_step_parity.py"))
    status = pytest.main(["-q", "-p", "no:cacheprovider", *files])
    print(simd.LANES)
    sys.exit(status)


@pytest.mark.slow
@pytest.mark.skipif("+avx2" not in simd.PROCESSOR[2].split(","), reason="needs AVX2")
@pytest.mark.parametrize(("name", "features", "lanes"), [("haswell", AVX2 + VNNI, 8), ("x86-64", "+sse2", 4)])
def test_numerical_tests_pass_with_narrower_vectors(name, features, lanes):
    output = isolated.run_isolated(run_numerical_tests, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
    assert output.splitlines()[-1] == str(lanes)

"""The Triton kernels compile for real GPUs, at real models' shapes, and use them well."""

import pytest

from tests.support import compile_triton

pytest.importorskip("triton")
RTX_SHARED_BYTES = 99 * 1024
H100_SHARED_BYTES = 227 * 1024  # of a multiprocessor
ONE_CASE_OF_EACH_KERNEL = [
    "attention: linear, 4 rows of 128",
    "join: sinks",
    "product: int4 by 32, 64 rows of bf16",
    "sum",
    "experts: bf16 by 4096, 4 pairs",
    "draw",
    "noise",
]


def check(kernels):
    assert kernels.keys() >= set(ONE_CASE_OF_EACH_KERNEL)
    for name, kernel in kernels.items():
        kind = name.partition(":")[0]
        assert not kernel["spilled"], name
        assert kernel["shared"] <= RTX_SHARED_BYTES, name
        if kind in ("attention", "join"):
            assert kernel["tensor_cores"] == (kind == "attention"), name
            assert 3 * kernel["shared"] <= H100_SHARED_BYTES, name  # room for three programs
        if kind in ("product", "experts"):
            assert kernel["prefetches"], name
            assert kernel["tensor_cores"] == ("fp32" not in name), name


def test_each_kernel_compiles_with_no_spill(tmp_path):
    check(compile_triton.report(90, tmp_path, ONE_CASE_OF_EACH_KERNEL))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_every_shape_compiles_with_no_spill(capability, tmp_path):
    check(compile_triton.report(capability, tmp_path))

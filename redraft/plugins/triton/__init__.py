"""Triton kernels, for the torch back end on a GPU. Import them only where `has_kernels` holds."""

import os
import shutil
import sysconfig
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from torch import Tensor


def has_kernels(x: Tensor) -> bool:
    """Whether the Triton kernels can run on the device that holds x."""
    return x.is_cuda and triton_works()


@cache
def triton_works() -> bool:
    """Whether Triton has all that it needs. If not, this warns once, and names what is missing."""
    missing = _missing_requirement()
    if missing:
        warnings.warn(
            f"redraft runs without its Triton kernels, which is slower: {missing}",
            stacklevel=1,
        )
    return missing is None


def _missing_requirement() -> str | None:
    """Triton compiles a C launcher for each kernel, and fails obscurely if it cannot."""
    if find_spec("triton") is None:
        return "Triton is not installed. Run pip install triton"
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(shutil.which(compiler) for compiler in compilers):
        return (
            f"Triton needs a C compiler, and {compilers[0]} is not found. Install gcc, or set CC."
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python.h. Install Python's headers, as with apt install python3-dev."
    return None

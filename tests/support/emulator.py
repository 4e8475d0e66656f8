"""The CPU kernels of other processors: Arm's under qemu, and AVX-512's on SIMDe's intrinsics."""

import io
import shutil
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from redraft.plugins import KERNEL_DOMAIN
from redraft.plugins.cpu import library

_COMPILERS = {"gcc": ["aarch64-linux-gnu-gcc"], "clang": ["clang", "--target=aarch64-linux-gnu"]}
# The oldest processor of each instruction set, so that a newer instruction would be a fault.
_PROCESSORS = {"NEON": "cortex-a53", "DOTPROD": "neoverse-n1"}
_SIMDE = "AVX512 by SIMDe"  # qemu has no AVX-512
TARGETS = [*(f"{name} by {compiler}" for name in _PROCESSORS for compiler in _COMPILERS), _SIMDE]
_HERE = Path(__file__).parent


def _arm_commands(target):
    """The words that compile for the target, and those that go before the program."""
    instructions, compiler = target.split(" by ")
    programs = ("qemu-aarch64", _COMPILERS["gcc"][0], _COMPILERS[compiler][0])
    if not all(map(shutil.which, programs)):
        pytest.skip("needs Debian's qemu-user, gcc-aarch64-linux-gnu and clang")
    compile_words = [*_COMPILERS[compiler], *library.FLAGS[instructions], "-static"]
    return compile_words, ["qemu-aarch64", "-cpu", _PROCESSORS[instructions]]


def _simde_commands():
    if not Path("/usr/include/simde").exists():
        pytest.skip("needs Debian's libsimde-dev")
    # As on the real processor, x is rounded to integers by a fused multiply-add.
    return ["gcc", "-mfma", "-Wno-psabi", "-include", _HERE / "avx512_in_c.h"], []


class Emulator:
    def __init__(self, target, folder):
        compiler, runner = _simde_commands() if target == _SIMDE else _arm_commands(target)
        program = folder / "kernels"
        sources = [*library.SOURCES.glob("*.c"), _HERE / "kernel_host.c"]
        command = [*compiler, *library.COMMON_FLAGS, *sources, "-o", program, "-lm"]
        subprocess.run(command, check=True)
        self._command = [*runner, program]

    def session(self, model):
        """Like ONNX Runtime's, for a ModelProto. ONNX's own reference runs the standard ops."""
        names = {node.op_type for node in model.graph.node if node.domain == KERNEL_DOMAIN}
        ops = [
            type(name, (OpRun,), {"op_domain": KERNEL_DOMAIN, "_run": partial(self._run, name)})
            for name in names
        ]
        return ReferenceEvaluator(model, new_ops=ops)

    def _run(self, name, *inputs):
        given = b"".join(map(_serialized, inputs))
        done = subprocess.run([*self._command, name], input=given, capture_output=True)
        if done.returncode:
            raise RuntimeError(f"{name} ended with {done.returncode}: {done.stderr.decode()}")
        results, outputs = io.BytesIO(done.stdout), []
        while header := results.read(48):
            rank, *sizes, size = np.frombuffer(header, np.int64)
            outputs.append(np.frombuffer(results.read(size), np.float32).reshape(sizes[:rank]))
        return tuple(outputs)


def _serialized(array):
    if array is None:
        return np.array([-1, 0, 0, 0, 0, 0]).tobytes()
    header = [array.ndim, *array.shape, *[0] * (4 - array.ndim), array.nbytes]
    return np.array(header).tobytes() + array.tobytes()

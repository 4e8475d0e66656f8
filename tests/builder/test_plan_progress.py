"""Following the compiler's process."""

import os
import signal

import onnx
import pytest

from redraft import backends
from redraft.builder.tensorrt.plan import compile_plan
from redraft.format.recipe import Recipe
from redraft.format.tensors import Bounds, Signature, TensorSpec
from tests.builder.plans import needs_a_compiler

pytestmark = needs_a_compiler


def compile_softmax(folder, show_progress):
    graph = "g (float[rows, 8] x) => (float[rows, 8] y) { y = Softmax(x) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> {graph}')
    onnx.save(model, folder / "model.onnx")
    ends = ((TensorSpec(name, "float32", ("rows", 8), "result"),) for name in "xy")
    profiles = {str(rows): {"rows": Bounds(1, rows, rows)} for rows in (4, 64)}
    library = backends.choose_backend("tensorrt").library
    compile_plan(folder, Signature(*ends, profiles), library, Recipe("model"), show_progress)


def test_a_compile_reports_its_progress(tmp_path):
    shares = []
    compile_softmax(tmp_path, shares.append)
    assert shares == sorted(shares) and 0 < shares[0] <= 0.5 and shares[-1] == 1


@pytest.mark.slow
def test_an_interrupt_stops_the_compiler(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        compile_softmax(tmp_path, lambda share: os.kill(os.getpid(), signal.SIGINT))
    assert not (tmp_path / "model.plan").exists()

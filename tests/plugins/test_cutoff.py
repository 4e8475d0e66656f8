"""Each lowering of the cutoff keeps exactly the tokens that a sort keeps."""

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from redraft.plugins import lower_onnxruntime, lower_tensorrt
from redraft.plugins.cutoff import cutoff, on_grid
from redraft.plugins.emitter import Emitter


def lowered(lowering):
    inputs = [ir.val(name, ir.DataType.FLOAT, ["r", "k", f"{name}_v"]) for name in "abc"]
    op = Emitter()
    (output,) = lowering(op, *inputs)
    output.dtype = ir.DataType.FLOAT
    graph = ir.Graph(inputs, [output], nodes=op.tape.nodes, opset_imports={"": 24}, name="cutoff")
    session = ort.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())
    return lambda *tensors: torch.from_numpy(
        session.run(None, {name: t.numpy() for name, t in zip("abc", tensors, strict=True)})[0]
    )


@pytest.fixture(scope="module", params=["torch", "onnxruntime", "tensorrt"])
def cut(request):
    modules = {"onnxruntime": lower_onnxruntime, "tensorrt": lower_tensorrt}
    return lowered(modules[request.param].cutoff) if request.param in modules else cutoff


def distances(spread, size=50_000):
    logits = spread * torch.randn(2, 3, size, generator=torch.Generator().manual_seed(0))
    return on_grid(logits.amax(-1, keepdim=True) - logits)


@pytest.mark.parametrize("spread", [1e-4, 0.1, 3.0, 40.0])
@pytest.mark.parametrize("k", [1, 2, 50, 5000, 49_999])
def test_top_k_is_exact_over_a_large_vocabulary(cut, spread, k):
    levels = distances(spread)
    found = cut(levels, torch.ones_like(levels), torch.full((2, 3, 1), float(k)))
    assert torch.equal(found, levels.kthvalue(k, keepdim=True).values)


@pytest.mark.parametrize("spread", [0.1, 3.0])
@pytest.mark.parametrize("p", [1e-9, 0.5, 0.9, 0.999])
def test_top_p_keeps_the_fewest_tokens_that_reach_the_mass(cut, spread, p):
    levels = distances(spread)
    mass = (-levels).softmax(-1)
    found = cut(levels, mass, torch.full((2, 3, 1), p))
    # The slack is the rounding of an fp32 sum.
    assert ((mass.double() * (levels <= found)).sum(-1) >= p - 2e-5).all()
    assert ((mass.double() * (levels < found)).sum(-1) < p + 2e-5).all()


@pytest.mark.parametrize(("k", "kept"), [(1, 2), (2, 2), (3, 5), (6, 6), (99, 7)])
def test_ties_are_kept(cut, k, kept):
    levels = on_grid(torch.tensor([[[1.5, 0, 1.5, 4, 0, 1.5, np.inf]]]))
    assert (
        levels <= cut(levels, torch.ones_like(levels), torch.tensor([[[float(k)]]]))
    ).sum() == kept

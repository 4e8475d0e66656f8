"""Each lowering of the cutoffs keeps the tokens that a sort keeps, up to its resolution."""

from functools import cache
from typing import NamedTuple

import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch

from redraft.plugins.lowering import lower_onnxruntime, lower_tensorrt
from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.ops.cutoff import DEEPEST_LEVEL, levels_of, top_k_cutoff, top_p_cutoff


class Cutoffs(NamedTuple):
    top_k: object
    top_p: object
    resolution: float  # in nats


def lowered(lowering):
    @cache
    def session_for(*shapes):
        inputs = [ir.val(f"x{i}", ir.DataType.FLOAT, [*shape]) for i, shape in enumerate(shapes)]
        op = Emitter()
        (output,) = lowering(op, *inputs, vocab_size=shapes[0][2])
        graph = ir.Graph(inputs, [output], nodes=op.tape.nodes, opset_imports={"": 24}, name="cut")
        model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1  # so that the sessions, which are kept, hold no threads
        return ort.InferenceSession(model, options)

    def run(*tensors):
        session = session_for(*(x.shape for x in tensors))
        feeds = {f"x{i}": x.numpy() for i, x in enumerate(tensors)}
        return torch.from_numpy(session.run(None, feeds)[0])

    return run


def of(lowerings, resolution):
    return Cutoffs(lowered(lowerings["TopKCutoff"]), lowered(lowerings["TopPCutoff"]), resolution)


FORMS = {
    "torch": Cutoffs(top_k_cutoff, top_p_cutoff, 0),
    "onnxruntime": of(lower_onnxruntime.LOWERINGS, 2**-23),
    "tensorrt, fp32": of(lower_tensorrt.lowerings("float32", in_place=True), 2**-23),
    "tensorrt, bf16": of(lower_tensorrt.lowerings("bfloat16", in_place=True), 2**-10),
}


@pytest.fixture(params=FORMS)
def cut(request):
    return FORMS[request.param]


@cache
def distances(spread, size=50_021):  # a prime, so that it must be padded into groups
    logits = spread * torch.randn(2, 3, size, generator=torch.Generator().manual_seed(0))
    return levels_of(logits.amax(-1, keepdim=True) - logits)


def setting(value, rows=2):
    return torch.full((rows, 1, 1), float(value))


@pytest.mark.parametrize("spread", [1e-4, 0.1, 3.0, 40.0])
@pytest.mark.parametrize("k", [1, 2, 50, 5000, 49_999])
def test_top_k_over_a_large_vocabulary(cut, spread, k):
    levels = distances(spread)
    found, exact = (
        cut.top_k(levels, setting(k), setting(1)),
        levels.kthvalue(k, keepdim=True).values,
    )
    assert (exact <= found).all() and (found <= (exact + cut.resolution).nextafter(found)).all()


@pytest.mark.parametrize("spread", [0.1, 3.0])
@pytest.mark.parametrize("p", [1e-9, 0.5, 0.9, 0.999])
@pytest.mark.parametrize("limit", [0.3, DEEPEST_LEVEL])
def test_top_p_keeps_the_fewest_tokens_that_reach_the_mass(cut, spread, p, limit):
    levels = distances(spread)
    mass = (-levels.double()).masked_fill(levels > limit, -torch.inf).softmax(-1)
    found = cut.top_p(levels, setting(p), setting(1), torch.full((2, 3, 1), limit))
    # The slack is the rounding of an fp32 sum.
    assert ((mass * (levels <= found)).sum(-1) >= p - 2e-5).all()
    boundary = (found - cut.resolution).nextafter(torch.zeros(1))
    assert ((mass * (levels < boundary)).sum(-1) < p + 2e-5).all()


def test_a_top_p_above_one_keeps_every_token(cut):
    levels = distances(3.0)
    assert (levels <= cut.top_p(levels, setting(2), setting(1), torch.full((2, 3, 1), 63.0))).all()


@pytest.mark.parametrize(("k", "kept"), [(1, 2), (2, 2), (3, 5), (6, 6), (99, 7)])
@pytest.mark.parametrize("temperature", [1, 1e5])
def test_ties_are_kept(cut, k, kept, temperature):
    levels = levels_of(torch.tensor([[[1.5, 0, 1.5, 4, 0, 1.5, torch.inf]]]) / temperature)
    assert (levels <= cut.top_k(levels, setting(k, 1), setting(temperature, 1))).sum() == kept


def test_a_plans_draw_is_the_argmax():
    scores = 5 * torch.randn(2, 3, 152_064, generator=torch.Generator().manual_seed(0))
    scores[0] -= 90
    scores[:, :, ::2] = -torch.inf
    scores[1, 0, [9, 5]] = 30
    draw = lowered(lower_tensorrt.lowerings("float32", in_place=True)["BestDraw"])
    assert torch.equal(draw(scores), scores.argmax(-1))

"""Experts with GELU and a scale for each, as every back end runs them, against plain torch."""

import onnx_ir as ir
import onnxruntime as ort
import pytest
import torch
import torch.nn.functional as F

from redraft.builder.onnx.pack_weights import WeightPacker
from redraft.plugins import KERNEL_DOMAIN
from redraft.plugins.cpu import library
from redraft.plugins.lowering.emitter import Emitter
from redraft.plugins.lowering.lower_experts import experts_for_onnxruntime, experts_for_tensorrt
from redraft.plugins.ops import experts
from redraft.plugins.ops.quantized import dequantize, quantize
from tests.plugins.test_cpu_kernels import SETS

COUNT, ACTIVE = 7, 3
FORMATS = ["float32", "bfloat16", "float16", "int8", "int4"]


class Mixture:
    def __init__(self, stored_as):
        self.precision = stored_as if stored_as.startswith("int") else ""
        # The floats' sizes leave a part of a vector, and of a task's rows.
        self.width, self.size = (96, 64) if self.precision else (76, 36)
        rng = torch.Generator().manual_seed(0)
        self.scales = torch.randn(COUNT, generator=rng)
        self.stored, self.dense = [], []
        for rows, columns in ((2 * self.size, self.width), (self.width, self.size)):
            weight = torch.randn(COUNT * rows, columns, generator=rng) / 6
            if self.precision:
                parts = quantize(weight, self.precision, torch.float32, 32)
                weight = dequantize(*parts, self.precision)
            else:
                weight = weight.to(getattr(torch, stored_as)).float()
                parts = (weight,)
            self.stored.append(parts)
            self.dense.append(weight.view(COUNT, rows, columns))

    def check(self, run):
        rng = torch.Generator().manual_seed(1)
        for tokens in (0, 1, 9):
            x, logits = (torch.randn(tokens, n, generator=rng) for n in (self.width, COUNT))
            best, chosen = logits.topk(ACTIVE)
            first, second = (matrices[chosen] for matrices in self.dense)
            gate, up = (first @ x[:, None, :, None]).chunk(2, dim=2)
            results = (second @ (F.gelu(gate, approximate="tanh") * up))[..., 0]
            expected = (results * (best.softmax(-1) * self.scales[chosen])[..., None]).sum(1)
            torch.testing.assert_close(run(x, logits), expected, atol=2e-5, rtol=1e-5)

    def graph(self, lowering, narrow):
        tensors = {f"w{i}": w for i, w in enumerate([*sum(self.stored, ()), self.scales])}
        weights = [ir.val(n, ir.tensor(w).dtype, list(w.shape)) for n, w in tensors.items()]
        x = ir.val("x", ir.DataType.FLOAT, ["tokens", self.width])
        logits = ir.val("logits", ir.DataType.FLOAT, ["tokens", COUNT])
        sizes = {"experts": COUNT, "active": ACTIVE, "width": self.width, "size": self.size}
        settings = {"precision": self.precision or "none", "has_expert_scales": 1}
        op = Emitter()
        (y,) = lowering(op, x, logits, *weights, **sizes, **settings, **experts.TANH_GELU._asdict())
        y.dtype = ir.DataType.FLOAT
        opsets = {"": 24, KERNEL_DOMAIN: 1, "com.microsoft": 1}
        graph = ir.Graph(
            [x, logits], [y], nodes=op.tape.nodes, initializers=weights, opset_imports=opsets
        )
        model = ir.Model(graph, ir_version=11, functions=[f(24) for f in op.functions.values()])
        packer = WeightPacker(model)
        for value in weights:
            tensor = tensors[value.name]
            ((_, data),) = packer.pack(value, tensor) if narrow else [(value, tensor)]
            raw = data.contiguous().view(torch.uint8).numpy().view(value.dtype.numpy())
            value.const_value = ir.tensor(raw.reshape(value.shape.numpy()), name=value.name)
        self.saved_bytes = packer.saved_bytes
        return ir.to_proto(model)


def runner(model, options=None):
    run = ort.InferenceSession(model.SerializeToString(), options).run
    return lambda x, logits: torch.tensor(run(None, {"x": x.numpy(), "logits": logits.numpy()})[0])


@pytest.mark.parametrize("stored_as", FORMATS)
def test_on_onnx_runtime_with_and_without_the_kernel(stored_as, monkeypatch):
    mixture = Mixture(stored_as)
    model = mixture.graph(experts_for_onnxruntime, narrow=True)
    active_weights = ACTIVE * 3 * mixture.width * mixture.size
    assert mixture.saved_bytes == (2 * active_weights if stored_as.endswith("16") else 0)
    mixture.check(runner(model))

    library.use_kernels(model)
    for instructions in SETS:
        monkeypatch.setattr(library, "instruction_set", lambda name=instructions: name)
        options = ort.SessionOptions()
        options.register_custom_ops_library(str(library.library()))
        options.intra_op_num_threads = 2
        mixture.check(runner(model, options))


@pytest.mark.parametrize("stored_as", ["float32", "int4"])
def test_in_the_graph_that_tensorrt_is_given(stored_as):
    mixture = Mixture(stored_as)
    mixture.check(runner(mixture.graph(experts_for_tensorrt, narrow=False)))


@pytest.mark.parametrize("method", [experts.one_by_one, experts.grouped, experts.gathered])
def test_on_torch(method, monkeypatch):
    monkeypatch.setattr(experts, "_choose_method", lambda x, second: method)
    mixture = Mixture("float32")
    first, second = (experts.ExpertMatrices(*parts) for parts in mixture.stored)
    given = (first, second, ACTIVE, experts.TANH_GELU, mixture.scales)
    mixture.check(lambda x, logits: experts.mix_experts(x, logits, *given))

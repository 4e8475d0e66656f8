"""The rewrites of a graph as ONNX Runtime loads it: fused layers, and stages that are jumped."""

from collections import Counter

import onnx
import pytest
import torch

import redraft
from redraft import SamplingParams
from redraft.plugins.cpu import library
from redraft.plugins.cpu.empty_stages import skip_empty_stages
from redraft.plugins.cpu.fusion import fuse
from tests.support import engines, families, reference, tiny

pytestmark = pytest.mark.skipif(
    library.instruction_set() not in library.FLAGS, reason="there are no kernels for this processor"
)
QUICK = {"llama": "linear", "qwen3": "paged"}
EVERY_FAMILY = [
    pytest.param(family, marks=() if family in QUICK else pytest.mark.slow)
    for family in dict.fromkeys([*QUICK, *families.CHANGES])
]


def ops_as_loaded(folder, *stages):
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    library.use_kernels(model)
    fuse(model.graph)
    skip_empty_stages(model.graph)
    nodes = [node for node in model.graph.node if node.name.startswith(stages)]
    return Counter(node.op_type for node in nodes if node.op_type != "Constant")


@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_fused_layers_give_the_models_logits(family, tmp_path):
    make = tiny.random_model if family in QUICK else families.random_model
    model = make(family).requires_grad_(False)
    for weight in model.parameters():
        weight.copy_(weight.bfloat16())  # so that the kernels take every product
    cache = QUICK.get(family, "linear")
    checkpoint = tiny.save(model, tmp_path / "model")
    folder = engines.build(checkpoint, tmp_path / "engine", drafter="ngram", kv_cache=cache)
    prompts = tiny.random_prompts([40, 7])
    params = SamplingParams(max_tokens=9, ignore_eos=True)
    with redraft.Engine(folder) as engine:
        for prompt, result in zip(prompts, engine.generate(prompts, params), strict=True):
            families.assert_same_answer(model, prompt, result.token_ids, params)
        logits = engines.score(engine, prompts[0]).logits
    torch.testing.assert_close(logits, reference.raw_logits(model, prompts[0]), atol=1e-4, rtol=0)

    if family in QUICK:
        layers = model.config.num_hidden_layers
        in_layers = ops_as_loaded(folder, "attention/", "mlp/")
        assert in_layers["MatMulBf12"] == 4 * layers and in_layers["RotateAndStore"] == layers
        assert not in_layers.keys() & {"RMSNormalization", "Split", "Sigmoid", "RotaryEmbedding"}
        assert ops_as_loaded(folder, "mlp/") == {"MatMulBf12": 2 * layers}
        assert ops_as_loaded(folder, "if/")["If"] == 5
        assert ops_as_loaded(folder, "sampling/").total() < 40

"""A real plan of Gemma 4 E2B's width and vocabulary, with its assistant. Nothing loads it."""

import shutil

import pytest
import torch
import transformers

import redraft
from redraft.format.manifest import PLAN, Manifest
from tests.builder.plans import needs_a_compiler
from tests.support import gemma4

pytestmark = [pytest.mark.slow, needs_a_compiler]

LAYER_TYPES = ["sliding_attention", "full_attention"] * 2


def save_random(raw, folder):
    config = transformers.AutoConfig.for_model(**raw)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.uniform_(-0.03, 0.03)
        else:
            weight.copy_(torch.randperm(len(weight)))
    model.save_pretrained(folder)
    return folder


def test_it_compiles_with_a_paged_cache_at_the_default_limits(tmp_path):
    fewer_layers = {"layer_types": LAYER_TYPES, "num_hidden_layers": 4, "num_kv_shared_layers": 2}
    text_config = gemma4.published_config("E2B")["text_config"] | fewer_layers
    model = save_random(text_config, tmp_path / "model")
    assistant = save_random(gemma4.published_assistant_config("E2B"), tmp_path / "assistant")
    options = {"backend": "tensorrt", "drafter": assistant, "kv_cache": "paged"}
    manifest = Manifest.read(redraft.build(model, tmp_path / "engine", **options))
    shutil.rmtree(tmp_path)  # pytest would keep these gigabytes

    assert (manifest.recipe.dtype, manifest.drafter_kind) == ("bf16", "assistant")
    caches = {spec.name for spec in manifest.signature.inputs if spec.role == "cache"}
    assert caches == {f"past_{part}_{layer}" for part in ("key", "value") for layer in (0, 1)}
    # The rest is kernels' sources. A second copy of the embeddings would be 805 MB.
    assert 0 < manifest.files[PLAN].size - manifest.weight_bytes < 400e6

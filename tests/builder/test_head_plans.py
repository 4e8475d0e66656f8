"""Real plans with an EAGLE-3, a DFlash or an MTP head in them. Nothing loads them."""

import json
import re
import shutil
from collections import defaultdict

import pytest
import torch
import transformers
from safetensors.torch import save_file

import redraft
from redraft import backends
from redraft.format.kernel_list import read_kernels
from redraft.format.manifest import KERNELS, PLAN, Manifest
from tests.builder.plans import compile_checkpoint, needs_a_compiler
from tests.builder.test_family_plans import real_sizes
from tests.support import mtp

pytestmark = [pytest.mark.slow, needs_a_compiler]

VOCAB, HIDDEN, MLP, KEYS, DRAFT_VOCAB = 151936, 4096, 12288, 1024, 32000
QWEN3_8B = {
    **{"vocab_size": VOCAB, "hidden_size": HIDDEN, "intermediate_size": MLP, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 40960},
}
CONFIGS = {
    "eagle3": {
        **{"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"},
        **{"num_hidden_layers": 1, "draft_vocab_size": DRAFT_VOCAB},
        "eagle_aux_hidden_state_layer_ids": [0, 1, 2],
    },
    "dflash": {
        **{"architectures": ["DFlashDraftModel"], "model_type": "qwen3"},
        **{"num_hidden_layers": 2, "block_size": 16},
        "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [0, 1]},
    },
}
# TensorRT-RTX 1.7.1 stores the CUDA source of each kernel that it generates, for each profile, and
# every source begins with the same 128 KB of helper functions. It also stores each profile's graph
# as text. These bounds are for each kernel in the plan's list, of which some are not generated.
# The sources here take 98 MB with DFlash and 120 MB with EAGLE-3. The width hardly changes that.
SOURCE_BYTES_A_KERNEL = 130_000
GRAPH_BYTES_A_KERNEL = 12_000


def head_shapes(kind):
    is_eagle = kind == "eagle3"
    read = HIDDEN * (1 + is_eagle)
    layer = {f"self_attn.{n}_proj": (KEYS, read) for n in "kv"}
    layer |= {"self_attn.q_proj": (HIDDEN, read), "self_attn.o_proj": (HIDDEN, HIDDEN)}
    layer |= {f"mlp.{n}_proj": (MLP, HIDDEN) for n in ("gate", "up")}
    layer |= {"mlp.down_proj": (HIDDEN, MLP)}
    layer |= {f"{n}_layernorm": (HIDDEN,) for n in ("input", "post_attention")}
    if is_eagle:
        own = {"lm_head": (DRAFT_VOCAB, HIDDEN), "layers.0.hidden_norm": (HIDDEN,)}
    else:
        layer |= {f"self_attn.{n}_norm": (128,) for n in "qk"}
        own = {"hidden_norm": (HIDDEN,)}
    layers = range(CONFIGS[kind]["num_hidden_layers"])
    own |= {f"layers.{i}.{name}": shape for i in layers for name, shape in layer.items()}
    return own | {"fc": (HIDDEN, (2 + is_eagle) * HIDDEN), "norm": (HIDDEN,)}


def kernel_sources(plan, within):
    """The CUDA sources in a TensorRT-RTX plan, which come before its weights, as plain text."""
    with plan.open("rb") as file:
        texts = re.findall(rb"[\t\n -~]{5000,}", file.read(within))
    return [text for text in texts if b"__global__" in text]


def bytes_stored_twice(kind):
    """DFlash's matrices for keys and values are used twice: all layers' on the taps, to fill its
    caches, and each beside the queries', to draft. TensorRT joins products that have one input, and
    stores each joined matrix as a new constant. An EAGLE-3 plan has no such copy."""
    if kind != "dflash":
        return 0
    shapes = head_shapes(kind)
    twice = [shapes[name] for name in shapes if name.endswith(("k_proj", "v_proj"))]
    return sum(2 * rows * columns for rows, columns in twice)


@pytest.mark.parametrize(("kind", "cache"), [("eagle3", "paged"), ("dflash", "linear")])
def test_one_of_qwen3_8bs_width_compiles_at_the_default_limits(tmp_path, kind, cache, capsys):
    with torch.device("meta"):
        config = transformers.Qwen3Config(**QWEN3_8B, num_hidden_layers=2)
        model = transformers.Qwen3ForCausalLM(config).bfloat16()
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.uniform_(-0.03, 0.03)
    model.save_pretrained(tmp_path / "model")
    del model
    (head := tmp_path / "head").mkdir()
    (head / "config.json").write_text(json.dumps(QWEN3_8B | CONFIGS[kind]))
    tensors = {
        f"{name}.weight": torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        for name, shape in head_shapes(kind).items()
    }
    offsets = {"d2t": torch.arange(DRAFT_VOCAB)} if kind == "eagle3" else {}
    save_file(tensors | offsets, head / "model.safetensors")
    options = {"backend": "tensorrt", "drafter": head, "kv_cache": cache}
    folder = redraft.build(tmp_path / "model", tmp_path / "e", **options)
    manifest = Manifest.read(folder)
    beyond_weights = manifest.files[PLAN].size - manifest.weight_bytes
    is_rtx = backends.RTX in manifest.libraries
    sources = kernel_sources(folder / PLAN, within=beyond_weights)
    kernels = sum(map(len, read_kernels(folder / KERNELS).values())) if is_rtx else 0
    shutil.rmtree(tmp_path)  # pytest would keep these gigabytes

    assert (manifest.recipe.dtype, manifest.drafter_kind) == ("bf16", kind)
    assert manifest.max_nodes >= 60 and "past_drafter_value_0" in manifest.signature.tensors
    assert "decomposed" not in capsys.readouterr().err
    if not is_rtx:  # what standard TensorRT stores has not been measured
        assert 0 < beyond_weights < 100e6
        return
    source_bytes = sum(map(len, sources))
    assert 0 < len(sources) <= kernels and source_bytes < kernels * SOURCE_BYTES_A_KERNEL
    # This leaves 8 to 11 MB, and one more copy of even the smallest matrix would exceed the bound.
    graph_bytes = beyond_weights - source_bytes - bytes_stored_twice(kind)
    assert 0 < graph_bytes < kernels * GRAPH_BYTES_A_KERNEL


def drafting_bytes_of_a_plain_step(kernels):
    """TensorRT fuses the head's mask into the kernel that gathers the model's own context."""
    axes = defaultdict(int, batch=1, tokens=1, width=1, nodes=1, scored=1, context=1024, blocks=64)
    return sum(
        kernel.bytes(axes)
        for kernel in kernels["plain"]
        if kernel.stage == "drafting" and all(x.tensor != "present_key_1" for x in kernel.reads)
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", {"kv_cache": "paged"}),
        ("qwen3_5_moe_text", {"kv_cache": "linear", "draft_quantize": "int8"}),
    ],
    ids=["dense", "experts"],
)
def test_an_mtp_head_of_a_real_width_compiles_at_the_default_limits(tmp_path, family, options):
    model = mtp.random_model(family, **real_sizes(family)).bfloat16()
    head = {name: weight.bfloat16() for name, weight in mtp.random_head(model).items()}
    checkpoint = mtp.save(model, tmp_path / "model", head)
    manifest, _ = compile_checkpoint(checkpoint, tmp_path / "e", "auto", redraft.build, **options)
    is_rtx = backends.RTX in manifest.libraries
    kernels = read_kernels(tmp_path / "e" / KERNELS) if is_rtx else None
    shutil.rmtree(tmp_path)

    assert (manifest.drafter_kind, manifest.max_nodes) == ("mtp", 32)
    assert "past_drafter_value_0" in manifest.signature.tensors
    if kernels and "draft_quantize" not in options:
        cached_by = ("fc.weight", "q_proj.weight", "k_proj.weight", "v_proj.weight")
        needed = sum(weight.nbytes for name, weight in head.items() if name.endswith(cached_by))
        assert needed < drafting_bytes_of_a_plain_step(kernels) < 1.02 * needed

"""Plans of Llama 3.1 8B's width and vocabulary, at the default limits. Nothing loads them."""

import shutil

import pytest
import torch
import transformers

import redraft
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import save_drafter
from redraft.format.manifest import Manifest
from redraft.models.drafters.redrafter import ReDrafter, ReDrafterConfig
from tests.builder.plans import needs_a_compiler

pytestmark = [pytest.mark.slow, needs_a_compiler]

VOCAB, HIDDEN, MLP, LAYERS, DRAFT_VOCAB = 128256, 4096, 14336, 2, 4096
LAYER_WEIGHTS = LAYERS * HIDDEN * (3 * MLP + 2 * HIDDEN + 2 * 1024)
BYTES_A_WEIGHT = {None: 2, "fp8": 1, "int4": 0.5}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full-width")
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        intermediate_size=MLP,
        num_hidden_layers=LAYERS,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131072,
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    rng = torch.Generator().manual_seed(0)
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.uniform_(-0.03, 0.03, generator=rng)
    model.save_pretrained(folder / "model")
    del model
    drafter = ReDrafterConfig(VOCAB, HIDDEN, HIDDEN, 2, True, DRAFT_VOCAB)
    save_drafter(ReDrafter(drafter), folder / "drafter", Provenance(), compact=True)
    yield folder
    shutil.rmtree(folder)  # pytest would keep these gigabytes


@pytest.mark.parametrize(
    ("quantize", "kv_cache"), [(None, "linear"), ("fp8", "paged"), ("int4", "linear")]
)
def test_it_compiles_and_its_weights_stay_small(sources, quantize, kv_cache, capsys):
    out = redraft.build(
        sources / "model",
        sources / "engine",
        backend="tensorrt",
        drafter=sources / "drafter",
        quantize=quantize,
        kv_cache=kv_cache,
    )
    manifest = Manifest.read(out)
    shutil.rmtree(out)
    recipe, said = manifest.recipe, capsys.readouterr().err
    assert (recipe.dtype, recipe.max_batch_size, recipe.max_seq_len) == ("bf16", 8, 32768)
    assert (recipe.max_nodes, manifest.signature.profiles["prompt"]["width"].max) == (32, 512)
    assert "Back end: tensorrt" in said and "decomposed" not in said

    unquantized = 2 * HIDDEN * (2 * VOCAB + DRAFT_VOCAB + 6 * HIDDEN)  # with the drafter
    weights = unquantized + LAYER_WEIGHTS * BYTES_A_WEIGHT[quantize]
    # The rest is kernels and scales. One more copy of the layers, even in int4, would be 218 MB.
    assert 0 < manifest.files["model.plan"].size - weights < 100e6

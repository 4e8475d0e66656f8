"""A family and a graph drafter defined here, outside the package, run on every back end.

The family has its own norm, MLP and names. The drafter taps a layer, and has a cache of its own.
"""

import json
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from redraft import SamplingParams
from redraft.builder.drafting.drafters import DRAFTERS, DrafterKind
from redraft.builder.drafting.speculative import SpeculativeConfig
from redraft.models.decoder import DecoderConfig, LayerSpec
from redraft.models.drafters.beam_search import beam_search
from redraft.models.drafters.graph_drafter import GraphDrafter, GraphDrafterConfig
from redraft.models.families import FAMILIES, llama
from redraft.models.family import Family
from redraft.models.layers import AttentionSpec
from redraft.models.spec import CacheSpec, ModuleSpec
from redraft.plugins.ops.attention import cached_attention
from redraft.runtime.request_state import RequestState
from tests.support import engines, reference, tiny


@dataclass(frozen=True)
class LayerNormSpec(ModuleSpec, kind="toy_norm"):
    eps: float

    def build(self, width):
        return nn.LayerNorm(width, self.eps)


@dataclass(frozen=True)
class PlainMLPSpec(ModuleSpec, kind="toy_mlp"):
    norm: ModuleSpec
    size: int

    def build(self, width):
        return PlainMLP(self, width)


class PlainMLP(nn.Module):
    def __init__(self, spec, width):
        super().__init__()
        self.norm = spec.norm.build(width)
        self.up, self.down = nn.Linear(width, spec.size), nn.Linear(spec.size, width)

    def forward(self, x):
        return self.down(F.gelu(self.up(self.norm(x)), approximate="tanh"))


def toy_decoder(c):
    norm, size = LayerNormSpec(c.norm_epsilon), c.hidden_size // c.num_attention_heads
    heads = (c.num_attention_heads, c.num_key_value_heads, size)
    attention = AttentionSpec(norm, *heads, qkv_bias=True, output_bias=True)
    layers = (LayerSpec(attention, PlainMLPSpec(norm, c.intermediate_size)),) * c.num_hidden_layers
    return DecoderConfig(c.vocab_size, c.hidden_size, size, layers, norm, c.tie_word_embeddings)


MLP_NAMES = {
    "layers.{}.mlp.up": ["model.layers.{}.mlp.c_fc"],
    "layers.{}.mlp.down": ["model.layers.{}.mlp.c_proj"],
}
TOY_FAMILY = Family(toy_decoder, llama.NAMES | MLP_NAMES, implements=["hidden_act"])
TAP, SIZE = 1, 8


class ToyDrafterConfig(GraphDrafterConfig, kind="toy_drafter"):
    taps, caches = (TAP,), (CacheSpec(heads=2, head_size=SIZE),)

    def build(self):
        return ToyDrafter()


class ToyDrafter(GraphDrafter):
    """A bigram model, nudged by one head of attention over the tapped states of the whole text."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(tiny.HIDDEN + SIZE, tiny.VOCAB_SIZE, bias=False)
        self.register_buffer("vocabulary", torch.arange(tiny.VOCAB_SIZE))

    def observe(self, observed, caches):
        heads = observed.taps[0][:, : 3 * SIZE].reshape(-1, 3, SIZE)
        query, new = heads.split([1, 2], dim=1)
        attended, cache = cached_attention(query, new, caches[0], observed.context)
        return attended.reshape(-1, SIZE), [cache]

    def propose(self, state, root, embed, noise, beams, past):
        def advance(state, tokens):
            return state, self.head(torch.cat([embed(tokens), state], dim=2))

        return beam_search(advance, state, root, self.vocabulary, noise, beams)


@pytest.fixture(scope="module")
@torch.no_grad()
def model():
    model = tiny.random_model("starcoder2")
    for layer in model.model.layers:
        layer.mlp.c_proj.weight.mul_(0.2)
    model.model.norm.bias.mul_(0.05)
    return model


@pytest.fixture(scope="module")
def head(model):
    nudge = torch.randn(tiny.VOCAB_SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    return torch.cat([model.lm_head.weight * model.model.norm.weight, 0.3 * nudge], 1).detach()


@torch.no_grad()
def best_first_score(model, head, text):
    """The toy drafter's, worked out from scratch. The text's last token is the root."""
    tapped = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states[TAP][0]
    query, keys, values = tapped[:, : 3 * SIZE].split(SIZE, dim=1)
    state = (keys @ query[-1] / SIZE**0.5).softmax(0) @ values
    embedded = model.model.embed_tokens.weight[text[-1]]
    return float((head @ torch.cat([embedded, state])).log_softmax(0).max())


@pytest.mark.parametrize(
    "backend",
    [
        "torch",
        pytest.param("onnxruntime", marks=pytest.mark.slow),  # a new drafter's trace is a long one
        pytest.param(engines.DOUBLE, marks=pytest.mark.slow),
        pytest.param("tensorrt", marks=engines.needs_gpu),
    ],
)
def test_they_run_with_no_edit_to_the_package(model, head, backend, tmp_path, monkeypatch):
    def configure(build):
        weights = {"head.weight": head, "vocabulary": torch.arange(tiny.VOCAB_SIZE)}
        return SpeculativeConfig(build.tree(), 2, ToyDrafterConfig(), lambda: weights)

    monkeypatch.setitem(FAMILIES, "starcoder2", TOY_FAMILY)
    monkeypatch.setitem(DRAFTERS, "toy", DrafterKind(configure))
    engine = engines.engine_for(model, tmp_path, backend, "toy", kv_cache="paged", chunk=16)
    assert "toy_mlp" in json.dumps(engines.core_of(engine).manifest.step)

    drafts, accept = [], RequestState.accept

    def note_draft(request, output):
        drafts.append((request.tokens + output.tokens, engines.drafted_scores(engine, request)[1]))
        accept(request, output)

    monkeypatch.setattr(RequestState, "accept", note_draft)
    # They end at different times. The last shares a block with the first.
    prompts, lengths = tiny.random_prompts([35, 3, 9, 20]), [6, 24, 12, 18, 15]
    prompts.append([*prompts[0][:20], 7])
    params = [SamplingParams(max_tokens=n, ignore_eos=True, tree_size=8) for n in lengths]
    results = engine.generate(prompts, params)
    expected = [reference.greedy(model, *each) for each in zip(prompts, lengths, strict=True)]
    assert [result.token_ids for result in results] == expected
    assert sum(result.stats.accepted_tokens for result in results) > 10
    assert results[-1].stats.cached_tokens == 16
    scratch = [best_first_score(model, head, text) for text, _ in drafts]
    assert [score for _, score in drafts] == pytest.approx(scratch, abs=1e-4)

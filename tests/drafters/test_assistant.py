"""Gemma 4's assistant drafts what transformers' own does, however the text was reached."""

import json
from itertools import cycle

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.generation.candidate_generator import SinglePositionMultiTokenCandidateGenerator

from redraft import RedraftError, SamplingParams
from redraft.builder.drafting.published_heads import suggest_published_head
from redraft.checkpoints.checkpoint import open_model
from redraft.checkpoints.drafters.assistant_files import StoredAssistant
from redraft.checkpoints.hub import find
from redraft.runtime.speculation.host_drafter import Chain
from redraft.runtime.speculation.ngrams import NgramDrafter
from redraft.step.step import Step
from tests.support import engines, families, gemma4, reference, tiny
from tests.support.heads import accepted_tokens, drafts_of, ngrams_from

DEPTH = engines.DRAFT_LEN
PAGED = {"kv_cache": "paged"}
INT8 = {"kv_dtype": "int8"}
# The first has shared layers and a head of clusters, as E2B has. The second has neither.
SMALL = ("gemma4_text", 24)
LARGE = ("gemma4_unified_text", 0)
slow = pytest.mark.slow


def whole_tree(max_tokens, **settings):
    settings = {"tree_size": engines.MAX_NODES} | settings
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **settings)


def build(model, assistant, folder, backend="torch", **options):
    checkpoint = tiny.save(model, folder / "model")
    drafter = tiny.save(assistant, folder / "assistant", tokenizer=False)
    return engines.build(checkpoint, folder / "engine", backend, drafter, chunk=16, **options)


def random_pair(family, clusters):
    model = families.random_model(family)
    return model, gemma4.random_assistant(model, clusters)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((SMALL, "torch", PAGED), id="small-torch-paged"),
        pytest.param((LARGE, "torch", {}), id="large-torch-linear"),
        pytest.param((SMALL, "onnxruntime", {}), id="small-onnxruntime-linear", marks=slow),
        pytest.param((SMALL, engines.DOUBLE, {}), id="small-double-linear", marks=slow),
        pytest.param((LARGE, "onnxruntime", PAGED), id="large-onnxruntime-paged", marks=slow),
        pytest.param((LARGE, engines.DOUBLE, PAGED), id="large-double-paged", marks=slow),
        pytest.param((SMALL, "torch", {"tp_size": 2}), id="small-two-ranks", marks=slow),
        pytest.param((SMALL, "tensorrt", {}), id="small-tensorrt", marks=engines.needs_gpu),
    ],
)
def built(request, tmp_path_factory):
    kind, backend, options = request.param
    pair = random_pair(*kind)
    folder = build(*pair, tmp_path_factory.mktemp("assistant"), backend, **options)
    with engines.open_engine(folder, backend) as engine:
        yield engine, *pair


def assert_scored_as_transformers_does(model, assistant, drafts, tolerance=1e-3):
    """Return the depths of the nodes that were compared."""
    depths = set()
    for text, paths, scores in drafts:
        if scores[1] > -torch.inf:  # or else the step drafted nothing for it
            expected = gemma4.AssistantReference(model, assistant, text)
            assert scores == pytest.approx([expected.score(path) for path in paths], abs=tolerance)
            depths |= {len(path) - 1 for path in paths}
    return depths


def accept_along_a_later_branch(monkeypatch, text):
    """Offer a wrong chain, and after it one that follows `text` for 1 to 3 tokens."""
    lengths = cycle([3, 1, 2])

    def chains(tokens):
        right = (text[len(tokens) :] + [0] * DEPTH)[:DEPTH]
        kept = [-1e-3] * next(lengths)
        wrong = Chain([(right[0] + 1) % 256] * DEPTH, [-1e-4] * DEPTH)
        return [wrong, Chain(right, kept + [-99.0] * (DEPTH - len(kept)))]

    monkeypatch.setattr(NgramDrafter, "propose", ngrams_from(chains))


def test_every_node_of_a_packed_batch(built, monkeypatch):
    """Prompts of several chunks share calls with trees, and the last reuses another's prefix."""
    engine, model, assistant = built
    drafts = drafts_of(engine, monkeypatch)
    prompts = tiny.random_prompts([1, 35, 6])
    prompts.append([*prompts[1][:33], 7])
    params = [whole_tree(4), whole_tree(2), whole_tree(9, tree_size=1), whole_tree(2)]
    results = engine.generate(prompts, params)
    assert {0, 1, 2} <= assert_scored_as_transformers_does(model, assistant, drafts)
    for prompt, done, settings in zip(prompts, results, params, strict=True):
        families.assert_same_answer(model, prompt, done.token_ids, settings)
    assert max(done.stats.cached_tokens for done in results) >= 32


def test_rejected_nodes_are_hidden_and_take_no_room_in_the_window(built, monkeypatch):
    engine, model, assistant = built
    (prompt,) = tiny.random_prompts([12], seed=1)
    answer = reference.greedy(model, prompt, 10)
    accept_along_a_later_branch(monkeypatch, prompt + answer)
    drafts = drafts_of(engine, monkeypatch)
    (done,) = engine.generate([prompt], whole_tree(10))
    assert done.token_ids == answer and done.stats.tokens_per_step > 2
    assert assert_scored_as_transformers_does(model, assistant, drafts)


def test_a_seed_and_a_constraint_give_the_text_of_plain_decoding(built):
    engine, _, _ = built
    for settings in ({"temperature": 0.9, "seed": 3}, {"regex": "[0-9]{6}"}):
        params = [SamplingParams(max_tokens=6, tree_size=size, **settings) for size in (8, 1)]
        tree, plain = (engine.generate(["hello"], each)[0] for each in params)  # one drafts no row
        assert tree.token_ids == plain.token_ids


@pytest.mark.parametrize("kind", [SMALL, LARGE], ids=["small", "large"])
def test_the_noise_of_a_draw_reaches_its_own_token(kind, tmp_path):
    with engines.open_engine(build(*random_pair(*kind), tmp_path), "torch") as engine:
        drafter = engines.executor_of(engine).step.drafter
    outputs = torch.randn(2 * 2, 32, generator=torch.Generator().manual_seed(0))  # 2 nodes a row
    noise = torch.zeros(2, tiny.VOCAB_SIZE)
    third_best = drafter._children(outputs, noise, nodes=2, beams=3).tokens[:, 1, 2]
    noise[[0, 1], third_best] = 100
    assert torch.equal(
        drafter._children(outputs, noise, nodes=2, beams=3).tokens[:, 1, 0], third_best
    )


@pytest.mark.parametrize("kind", [SMALL, LARGE], ids=["small", "large"])
def test_one_beam_is_the_chain_that_generate_drafts(kind, tmp_path, monkeypatch):
    """Only its first draft is compared: later ones see a rejected token's keys in transformers."""
    model, assistant = random_pair(*kind)
    theirs = []
    get_candidates = SinglePositionMultiTokenCandidateGenerator.get_candidates

    def note(self, input_ids, *arguments, **keywords):
        candidates, logits = get_candidates(self, input_ids, *arguments, **keywords)
        if logits is not None:
            theirs.append(candidates[0, input_ids.shape[1] - 1 :].tolist())
        return candidates, logits

    monkeypatch.setattr(SinglePositionMultiTokenCandidateGenerator, "get_candidates", note)
    assistant.generation_config.num_assistant_tokens = 6
    folder = build(model, assistant, tmp_path, beams=1, draft_len=6, max_nodes=7)
    with engines.open_engine(folder, "torch") as engine:
        drafts = drafts_of(engine, monkeypatch)
        for prompt in tiny.random_prompts([3, 20]):  # within the window, and past it
            theirs.clear()
            ids = torch.tensor([prompt])
            model.generate(ids, assistant_model=assistant, max_new_tokens=8, eos_token_id=None)
            engine.generate([prompt], whole_tree(1, tree_size=7))
            _, paths, _ = drafts[-1]
            assert paths[6] == theirs[0]
    assert assert_scored_as_transformers_does(model, assistant, drafts) == set(range(7))


@pytest.mark.parametrize(
    "backend",
    ["torch", pytest.param("onnxruntime", marks=slow), pytest.param(engines.DOUBLE, marks=slow)],
)
def test_it_reads_an_int8_cache(backend, tmp_path, monkeypatch):
    model, assistant = random_pair(*LARGE)
    (prompt,) = tiny.random_prompts([20])
    with engines.open_engine(build(model, assistant, tmp_path, backend, **INT8), backend) as engine:
        (plain,) = engine.generate([prompt], whole_tree(8, tree_size=1))
        accept_along_a_later_branch(monkeypatch, prompt + plain.token_ids)
        drafts = drafts_of(engine, monkeypatch)
        (done,) = engine.generate([prompt], whole_tree(8))
    assert done.token_ids == plain.token_ids and done.stats.accepted_tokens > 2
    assert assert_scored_as_transformers_does(model, assistant, drafts, tolerance=0.1)


@torch.no_grad()
def pair_that_needs_the_normed_state():
    """The model follows token t with t + 1, and the assistant guesses two on from its state.

    The model's final norm turns the sign of half of the state, so the state before it misleads.
    """
    model = families.random_model(LARGE[0], attention_bias=False)
    assistant = gemma4.random_assistant(model, hidden_size=tiny.HIDDEN, attention_bias=False)
    for layer in (*model.model.layers, *assistant.model.layers):
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    signs = torch.tensor([1.0, -1.0]).repeat(tiny.HIDDEN // 2)
    states = model.model.embed_tokens.weight * signs
    model.model.norm.weight.copy_(signs)
    model.lm_head.weight.copy_(states.roll(1, dims=0))
    assistant.pre_projection.weight.copy_(torch.eye(2 * tiny.HIDDEN)[tiny.HIDDEN :])
    assistant.model.norm.weight.fill_(1)
    assistant.lm_head.weight.copy_(states.roll(2, dims=0))
    return model, assistant


def test_its_drafts_are_accepted_only_if_it_gets_the_state_after_the_norm(tmp_path, monkeypatch):
    folder = build(*pair_that_needs_the_normed_state(), tmp_path)
    assert accepted_tokens(folder) >= 72  # every step's first draft, for 8 answers of 20 tokens

    observed = Step._observed

    def before_the_norm(step, *arguments):
        seen = observed(step, *arguments)
        return seen._replace(hidden=seen.hidden / step.decoder.norm.weight)

    monkeypatch.setattr(Step, "_observed", before_the_norm)
    assert accepted_tokens(folder) < 8


@pytest.mark.parametrize(("size", "layers"), [("E2B", [13, 14]), ("31B", [58, 59])])
def test_a_published_config_fits_its_model(size, layers, tmp_path):
    raw = gemma4.published_assistant_config(size)
    for name, config in (("model", gemma4.published_config(size)), ("assistant", raw)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    stored = StoredAssistant(find(str(tmp_path / "assistant")), open_model(str(tmp_path / "model")))
    config = stored.config(positions=1)
    with torch.device("meta"):
        ours = config.build()
        theirs = transformers.Gemma4AssistantForCausalLM(transformers.AutoConfig.for_model(**raw))
    layer_scalars = 4  # which transformers does not count as parameters
    assert sum(p.numel() for p in ours.parameters()) == theirs.num_parameters() + layer_scalars
    assert [read.layer for read in config.model_caches] == layers and not stored.warnings
    assert f"--drafter google/gemma-4-{size}-it-assistant" in suggest_published_head(
        f"google/gemma-4-{size}-it"
    )


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("refused")
    model, assistant = random_pair(*SMALL)
    return tiny.save(model, folder / "model"), tiny.save(assistant, folder / "a", tokenizer=False)


@pytest.mark.parametrize(
    ("changes", "text_changes", "words"),
    [
        ({"backbone_hidden_size": 96}, {}, "is for a hidden size of 96, but .* has 64"),
        ({}, {"vocab_size": 312}, "is for a vocabulary of 312"),
        ({}, {"head_dim": 8}, "reads windowed layers of 2 key-value heads of 8, but .* of 16"),
        ({}, {"num_kv_shared_layers": 1}, "every layer in num_kv_shared_layers"),
        ({}, {"enable_moe_block": True}, "sets enable_moe_block"),
        ({}, {"hidden_activation": "mish"}, "sets hidden_activation"),
        ({"num_centroids": 7}, {}, "num_centroids that divides"),
        ({"centroid_intermediate_top_k": 25}, {}, "of at most num_centroids"),
        ({"use_ordered_embeddings": "yes"}, {}, "use_ordered_embeddings as true or false"),
        ({"text_config": None}, {}, "text_config as an object"),
    ],
)
def test_a_config_that_does_not_fit_is_refused_without_its_weights(
    folders, changes, text_changes, words, tmp_path
):
    checkpoint, assistant = folders
    config = json.loads((assistant / "config.json").read_text())
    config["text_config"] |= text_changes
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(RedraftError, match=words):
        engines.build(checkpoint, tmp_path / "engine", "torch", tmp_path)


def test_other_families_ranks_and_damaged_files_are_refused(folders, checkpoint, tmp_path):
    model, assistant = folders
    with pytest.raises(RedraftError, match="is for Gemma 4, but .* has the model_type llama"):
        engines.build(checkpoint, tmp_path / "engine", "torch", assistant)
    for options, words in (
        ({"tp_size": 4}, "does not divide the assistant: see its 2 heads"),
        ({"tp_size": 2, "draft_quantize": "int8"}, "assistant: see its quantized blocks"),
    ):
        with pytest.raises(RedraftError, match=words):
            engines.build(model, tmp_path / "engine", "torch", assistant, **options)

    (tmp_path / "config.json").write_bytes((assistant / "config.json").read_bytes())
    stored = load_file(assistant / "model.safetensors")
    ordering = "masked_embedding.token_ordering"
    for changes, words in (
        ({ordering: stored[ordering] + 1}, "with each of the 288 tokens once"),
        ({"pre_projection.bias": torch.ones(32)}, "pre_projection.bias, which config.json has no"),
    ):
        save_file(stored | changes, tmp_path / "model.safetensors")
        with pytest.raises(RedraftError, match=words):
            engines.build(model, tmp_path / "engine", "torch", tmp_path)


def test_in_int8_it_drafts_nearly_the_same(folders, tmp_path, monkeypatch):
    model, assistant = folders
    first_drafts = []
    for options in ({}, {"draft_quantize": "int8"}):
        folder = engines.build(model, tmp_path / "engine", "torch", assistant, **options)
        with engines.open_engine(folder, "torch") as engine, monkeypatch.context() as patch:
            drafts = drafts_of(engine, patch)
            engine.generate(["hello"], whole_tree(1))
        first_drafts.append(drafts[0])
    (_, paths, scores), (_, int8_paths, int8_scores) = first_drafts
    assert int8_paths[1] == paths[1] and 0 < abs(int8_scores[1] - scores[1]) < 0.1

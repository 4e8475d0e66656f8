"""Qwen3.5's MTP head drafts what transformers' own does, however the text was reached."""

import re

import onnx
import pytest
import torch
import torch.nn.functional as F
from transformers.generation import candidate_generator

from redraft import SamplingParams
from redraft.format.manifest import GRAPH
from redraft.plugins.ops.quantized import dequantize, quantize
from redraft.tools import driving
from tests.support import engines, families, mtp, reference, tiny
from tests.support.heads import drafts_of

DENSE = "qwen3_5_text"
EXPERTS = "qwen3_5_moe_text"
PAGED = {"kv_cache": "paged"}
slow = pytest.mark.slow


def whole_tree(max_tokens, **settings):
    settings = {"tree_size": engines.MAX_NODES} | settings
    return SamplingParams(max_tokens=max_tokens, ignore_eos=True, **settings)


def open_built(checkpoint, out, backend="torch", drafter="mtp", **options):
    folder = engines.build(checkpoint, out, backend, drafter, chunk=16, **options)
    return engines.open_engine(folder, backend)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((DENSE, "torch", {}), id="dense-torch-linear"),
        pytest.param((EXPERTS, "torch", PAGED), id="experts-torch-paged"),
        pytest.param((DENSE, "onnxruntime", PAGED), id="dense-onnxruntime-paged", marks=slow),
        pytest.param((DENSE, engines.DOUBLE, PAGED), id="dense-double-paged", marks=slow),
        pytest.param((EXPERTS, "onnxruntime", {}), id="experts-onnxruntime-linear", marks=slow),
        pytest.param((EXPERTS, engines.DOUBLE, {}), id="experts-double-linear", marks=slow),
        pytest.param((EXPERTS, "tensorrt", {}), id="experts-tensorrt", marks=engines.needs_gpu),
    ],
)
def pair(request, tmp_path_factory):
    """An engine for which `auto` has picked the head, and transformers' reading of its files."""
    family, backend, options = request.param
    folder = tmp_path_factory.mktemp("mtp")
    checkpoint = mtp.save(mtp.random_model(family), folder / "model")
    with open_built(checkpoint, folder / "engine", backend, "auto", **options) as engine:
        yield engine, mtp.Reference(checkpoint)


def assert_scored_as_transformers_does(expected, drafts):
    """Return the depths of the nodes that were compared."""
    depths = set()
    for text, paths, scores in drafts:
        if len(paths[1]) < 2 or scores[1] == -torch.inf:  # the step drafted nothing for it
            continue
        assert paths[1] == [text[-1], int(expected.logprobs(text, []).argmax())]
        assert scores == pytest.approx([expected.path_score(text, p[1:]) for p in paths], abs=1e-3)
        depths |= {len(path) - 1 for path in paths}
    return depths


def test_every_node_of_a_packed_batch(pair, monkeypatch):
    """Prompts of several chunks share their calls with trees, and with steps that draft nothing."""
    engine, expected = pair
    drafts = drafts_of(engine, monkeypatch)
    prompts = tiny.random_prompts([1, 35, 6])
    params = [whole_tree(7), whole_tree(4), whole_tree(9, tree_size=1)]
    results = engine.generate(prompts, params)
    assert assert_scored_as_transformers_does(expected, drafts) == {0, 1, 2, 3}
    for prompt, done, settings in zip(prompts, results, params, strict=True):
        families.assert_same_answer(expected.model, prompt, done.token_ids, settings)
    assert results[0].stats.accepted_tokens > 0


def test_the_first_token_is_the_one_that_generate_drafts(pair, monkeypatch):
    """With `use_mtp`, transformers keeps the head's cache itself, and drafts one token."""
    engine, expected = pair
    generator = candidate_generator.MTPCandidateGenerator
    get_candidates = generator.get_candidates
    guesses = {}

    def note(self, input_ids, *args, **options):
        tokens, logits = get_candidates(self, input_ids, *args, **options)
        if logits is not None:
            guesses[input_ids.shape[1]] = logits[0, 0].log_softmax(-1).max(-1)
        return tokens, logits

    monkeypatch.setattr(generator, "get_candidates", note)
    (prompt,) = tiny.random_prompts([9], seed=2)
    expected.model.generate(torch.tensor([prompt]), max_new_tokens=9, use_mtp=True)
    drafts = drafts_of(engine, monkeypatch)
    engine.generate([prompt], whole_tree(8, tree_size=2))
    compared = [draft for draft in drafts if len(draft[0]) in guesses]
    assert len(compared) >= 3
    for text, paths, scores in compared:
        score, token = guesses[len(text)]
        assert paths[1][1] == token and scores[1] == pytest.approx(float(score), abs=1e-3)


def test_a_snapshot_is_reused_only_before_the_same_token(pair, monkeypatch):
    """The head's last cached slot was made from the token after the snapshot."""
    engine, expected = pair
    (text,) = tiny.random_prompts([20], seed=3)
    first_message = [*text, tiny.END]
    engine.generate([[*first_message, 1, 2]], whole_tree(1))
    drafts = drafts_of(engine, monkeypatch)
    (same,) = engine.generate([[*first_message, 1, 3, 4]], whole_tree(2))
    (other,) = engine.generate([[*first_message, 5, 3, 4]], whole_tree(2))
    assert (same.stats.cached_tokens, other.stats.cached_tokens) == (len(first_message), 0)
    assert assert_scored_as_transformers_does(expected, drafts)


def test_seeds_and_constraints_give_the_text_of_plain_decoding(pair):
    engine, expected = pair
    (prompt,) = tiny.random_prompts([5], seed=4)
    sampled = whole_tree(12, temperature=0.8, top_p=0.9, seed=1)
    constrained = [
        SamplingParams(max_tokens=12, regex="[a-z]{10}", tree_size=size)
        for size in (engines.MAX_NODES, 1)
    ]
    drawn, tree, plain = engine.generate([prompt] * 3, [sampled, *constrained])
    families.assert_same_answer(expected.model, prompt, drawn.token_ids, sampled)
    assert tree.text == plain.text and re.fullmatch("[a-z]{10}", tree.text)


@torch.no_grad()
def head_that_knows(model, text):
    """A head that maps the model's normed state at each token of `text` to that at the next.

    It ignores the token, and its layer adds nothing, so the state that it is fed is all it has.
    """
    before_norm = []
    with model.model.norm.register_forward_pre_hook(lambda _, args: before_norm.append(args[0][0])):
        normed = model.model(torch.tensor([text]), use_cache=False).last_hidden_state[0]
    inputs = F.rms_norm(normed[:-1], [tiny.HIDDEN], eps=model.config.rms_norm_eps)
    transition = (inputs.double().pinverse() @ before_norm[0][1:].double()).T.float()
    head = {name: torch.zeros_like(weight) for name, weight in mtp.random_head(model).items()}
    head["mtp.fc.weight"][:, tiny.HIDDEN :] = transition
    return head | {"mtp.norm.weight": model.model.norm.weight.clone()}


def test_acceptance_needs_the_state_after_the_final_norm(tmp_path, monkeypatch):
    model = mtp.random_model(DENSE)
    (prompt,) = tiny.random_prompts([4])
    answer = reference.greedy(model, prompt, 21)
    checkpoint = mtp.save(model, tmp_path / "model", head_that_knows(model, prompt + answer))

    chain = whole_tree(21, tree_size=engines.DRAFT_LEN + 1)
    with open_built(checkpoint, tmp_path / "engine", beams=1, max_nodes=chain.tree_size) as engine:

        def tokens_per_step():
            done = driving.complete_unaided(engines.core_of(engine), prompt, chain)
            assert done.token_ids == answer
            return done.stats.tokens_per_step

        assert tokens_per_step() == chain.tree_size

        step = engines.executor_of(engine).step
        before_norm = []
        step.decoder.norm.register_forward_pre_hook(lambda _, args: before_norm.append(args[0]))
        observe = step.drafter.observe
        monkeypatch.setattr(
            step.drafter,
            "observe",
            lambda observed, caches: observe(observed._replace(hidden=before_norm[-1]), caches),
        )
        assert tokens_per_step() < 1.3


def score_errors(checkpoint, engine):
    """How far each drafted node's score is from transformers'. Plain steps must run too."""
    expected = mtp.Reference(checkpoint)
    (prompt,) = tiny.random_prompts([9])
    (plain,) = engine.generate([prompt], whole_tree(6, tree_size=1))
    with pytest.MonkeyPatch.context() as patch:
        drafts = drafts_of(engine, patch)
        (done,) = engine.generate([prompt], whole_tree(6))
    assert done.token_ids == plain.token_ids
    errors = [
        score - expected.path_score(text, path[1:])
        for text, paths, scores in drafts
        for path, score in zip(paths[1:], scores[1:], strict=True)
    ]
    return torch.tensor(errors).abs()


def exact_in_int8(weight):
    if weight.dim() == 1:
        return weight
    codes, scales = quantize(weight.flatten(0, -2), "int8", torch.float32, 0)
    return dequantize(codes, scales, "int8").view(weight.shape)


@pytest.mark.parametrize(
    "backend",
    ["torch", pytest.param("onnxruntime", marks=slow), pytest.param(engines.DOUBLE, marks=slow)],
)
def test_in_int8(backend, tmp_path):
    model = mtp.random_model(EXPERTS)
    head = {name: exact_in_int8(weight) for name, weight in mtp.random_head(model).items()}
    checkpoint = mtp.save(model, tmp_path / "model", head)
    with open_built(checkpoint, tmp_path / "engine", backend, draft_quantize="int8") as engine:
        errors = score_errors(checkpoint, engine)
    # ONNX Runtime's experts round their activations to int8 too.
    assert errors.max() < (0.05 if backend == "onnxruntime" else 1e-3)


def test_beside_an_int8_cache(tmp_path):
    checkpoint = mtp.save(mtp.random_model(DENSE), tmp_path / "model")
    with open_built(checkpoint, tmp_path / "engine", kv_dtype="int8", **PAGED) as engine:
        assert score_errors(checkpoint, engine).max() < 0.05


@slow
def test_onnxruntime_keeps_16_bit_experts_in_16_bits(tmp_path):
    model = mtp.random_model(EXPERTS)
    head = {name: weight.bfloat16() for name, weight in mtp.random_head(model).items()}
    checkpoint = mtp.save(model, tmp_path / "model", head)
    with open_built(checkpoint, tmp_path / "engine", "onnxruntime") as engine:
        assert score_errors(checkpoint, engine).max() < 1e-3
    nodes = onnx.load(tmp_path / "engine" / GRAPH, load_external_data=False).graph.node
    assert sum(node.op_type.startswith("ExpertsBf16") for node in nodes) == engines.DRAFT_LEN


@slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="for ranks on a CPU")
@pytest.mark.parametrize(("family", "backend"), [(DENSE, "torch"), (EXPERTS, engines.DOUBLE)])
def test_two_ranks_share_its_mlp(family, backend, tmp_path):
    checkpoint = mtp.save(mtp.random_model(family), tmp_path / "model")
    with open_built(checkpoint, tmp_path / "engine", backend, tp_size=2) as engine:
        assert score_errors(checkpoint, engine).max() < 1e-3

"""`redraft train --kind eagle3`."""

import json
import shutil
from itertools import accumulate
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import redraft
from redraft import RedraftError, SamplingParams
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.hub import locate
from redraft.runtime.request_state import RequestState
from redraft.runtime.speculation.ngrams import NgramDrafter
from redraft.tools.profiling import profilers
from redraft.training import data, hardware, selfplay, taps, train
from redraft.training.corpus import Corpus, following
from redraft.training.fitting import Fitting
from redraft.training.options import TrainingOptions
from redraft.training.students import eagle3_student
from redraft.training.students.eagle3_student import Eagle3Student
from redraft.training.students.piecewise_attention import PiecewiseAttention
from redraft.training.taps import TappedConversation, TappedCorpus, packed
from tests.support import engines, tiny
from tests.support.cli import redraft_command
from tests.support.frozen import RELEASES
from tests.support.heads import ngrams_from
from tests.support.training import check_resuming, first_draft_acceptance, killed_after, run

TAPS = [0, 1, 2]


@pytest.fixture(scope="module", autouse=True)
def in_fp32():
    with mock.patch.object(hardware, "has_fast_bf16", return_value=False):
        yield


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    """The folder, the score and the student."""
    out = tmp_path_factory.mktemp("eagle3") / "head"
    with mock.patch.object(
        Eagle3Student, "save", autospec=True, side_effect=Eagle3Student.save
    ) as save:
        score = run(checkpoint, out, kind="eagle3", epochs=8)
    return out, score, save.call_args.args[0]


@pytest.fixture
def data_dir(trained, tmp_path):
    return shutil.copytree(trained[0].with_name("head.data"), tmp_path / "data")


@pytest.fixture
def no_ngrams(monkeypatch):
    monkeypatch.setattr(NgramDrafter, "propose", ngrams_from(lambda tokens: []))


@torch.no_grad()
def states_by_transformers(model, tokens):
    """Its list of hidden states ends in the normed one, so the last tap is caught on its way."""
    last = []
    with model.model.norm.register_forward_pre_hook(lambda _, given: last.append(given[0])):
        *inputs, hidden = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.cat([*([*inputs, *last][tap] for tap in TAPS), hidden], dim=2)[0]


def test_training_raises_acceptance_in_the_engine(
    checkpoint, trained, data_dir, tmp_path, no_ngrams
):
    with mock.patch.object(Fitting, "batches", lambda self: []):
        untrained = run(checkpoint, tmp_path / "untrained", kind="eagle3", data_dir=data_dir)
    rates, params = [], SamplingParams(max_tokens=12, ignore_eos=True, tree_size=8)
    for head in (tmp_path / "untrained", trained[0]):
        folder = engines.build(checkpoint, tmp_path / "engine", "torch", head)
        with engines.open_engine(folder, "torch") as engine:
            results = engine.generate(tiny.random_prompts([20] * 12), params)
        rates.append(sum(result.stats.tokens_per_step for result in results) / 12)
    assert rates[0] < 1.2 and rates[1] > 1.6
    assert untrained.tokens_per_step[8] < 1.2 and trained[1].tokens_per_step[8] > 1.6


def test_training_computes_what_the_engine_computes(
    model, checkpoint, trained, tmp_path, monkeypatch
):
    monkeypatch.setattr(eagle3_student, "_LARGEST_GAP", 1)  # the engine's positions have no gaps
    (prompt,), student, depth = tiny.random_prompts([20]), trained[2], 5
    tree = {"beams": 1, "draft_len": depth, "max_nodes": depth + 1}
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", trained[0], **tree)
    with (
        redraft.Engine(folder) as engine,
        mock.patch.object(
            RequestState, "accept", autospec=True, side_effect=RequestState.accept
        ) as accept,
    ):
        (done,) = engine.generate([prompt], SamplingParams(max_tokens=1, tree_size=depth + 1))
        drafted = engines.drafted_scores(engine, accept.call_args.args[0])

    # The states past the root are noise, which no depth may read, and other rows train beside it.
    states = torch.cat([states_by_transformers(model, prompt), torch.randn(depth, 4 * tiny.HIDDEN)])
    tokens, root = torch.tensor(prompt[1:] + done.token_ids * (depth + 1)), len(prompt) - 1
    text, logprobs = packed([TappedConversation(tokens, states, depth + 1)])[0], []
    rows = torch.tensor([root, root - 3, root + 1])
    for ahead, logits in zip(range(1, depth + 1), student(text, rows), strict=False):
        logprob, column = logits[0].log_softmax(-1).max(-1)
        text.tokens[root + ahead] = student.drafter.vocabulary[column]  # which the next depth reads
        logprobs.append(logprob.item())
    # The head's file is in fp16.
    expected = pytest.approx([0, *accumulate(logprobs)], abs=0.02)
    assert drafted == expected


def test_an_engine_with_it_is_quantized_constrained_and_measured(
    checkpoint, trained, tmp_path, monkeypatch
):
    folder = engines.build(checkpoint, tmp_path / "e", "torch", trained[0], quantize="int8")
    with redraft.Engine(folder) as engine:
        tree, plain = engine.generate(
            ["ab"] * 2, [SamplingParams(regex="[a-z]{20}", tree_size=size) for size in (8, 1)]
        )
    assert tree.text == plain.text and len(tree.text) == 20
    assert first_draft_acceptance(folder) > 0.3
    assert "eagle3" in redraft_command("inspect", folder).out
    monkeypatch.setattr(profilers, "_RUNS", 1)
    assert "drafting" in redraft_command("profile", folder, "--out", tmp_path / "inputs").out
    (prompts := tmp_path / "prompts.txt").write_text("hello")
    flags = ("--prompts", prompts, "--max-tokens", 30, "--tree-size", 8, "--json")
    contenders = json.loads(redraft_command("bench", folder, *flags).out)["contenders"]
    assert max(each["tokens_per_step"] for each in contenders.values()) > 1.3


def test_recorded_and_recomputed_taps_are_the_models(model, checkpoint, tmp_path):
    with killed_after(Fitting, "step", 0), pytest.raises(KeyboardInterrupt):
        run(checkpoint, tmp_path / "head", kind="eagle3", tokens=600)
    (shard,), (kept,) = (tmp_path.glob(f"head.data/{name}-*") for name in ("shard", "taps"))
    stored = Checkpoint(locate(str(checkpoint)))
    corpus = TappedCorpus(Corpus([shard], stored.fingerprint, tiny.VOCAB_SIZE), stored, [0], 7)
    with mock.patch.object(TappedCorpus, "_compute", side_effect=AssertionError):
        (recorded,) = corpus.pools([shard])
    kept.write_bytes(kept.read_bytes()[:-2] + b"??")
    for conversations in (recorded, *corpus.pools([shard])):
        assert len(conversations) > 10
        for tokens, states, answer_length in conversations:
            assert tokens[-answer_length - 1] == tiny.TURN
            expected = states_by_transformers(model, [tiny.TURN, *tokens[:-1].tolist()])
            torch.testing.assert_close(states.float(), expected, rtol=2**-8, atol=1e-4)


def test_pieces_cover_each_answer_token_once_with_its_labels():
    generator, depth = torch.Generator().manual_seed(0), 3
    texts = [torch.arange(1000 * i, 1000 * i + 40 + 7 * i) for i in range(30)]
    pool = [TappedConversation(text, text[:, None].float(), len(text) - 25) for text in texts]
    pieces = [piece for each in pool for piece in taps.pieces_of(each, depth, generator)]
    assert 0 < sum(piece.tokens[0] % 1000 == 0 for piece in pieces) < len(pieces) / 2
    drafted, ends = [], torch.stack([text[-1] for text in texts])
    for batch, starts in taps.batches_of(pieces, generator):
        roots, (ahead, inside) = batch.tokens[starts], following(batch, starts, depth)
        wanted = roots[:, None] + torch.arange(1, depth + 1)
        assert inside.equal(wanted <= ends[roots // 1000, None])
        assert batch.tokens[ahead][inside].equal(wanted[inside])
        assert batch.hidden[:, 0].equal(batch.tokens.to(batch.hidden.dtype))
        drafted.append(roots)
    assert len((drafted[0] // 1000).unique()) > 8
    assert torch.cat(drafted).sort().values.equal(torch.cat([text[25:] for text in texts]))


def test_a_row_attends_to_its_own_piece_and_its_own_drafts():
    torch.manual_seed(0)
    piece = torch.arange(4).repeat_interleave(torch.tensor([5, 11, 2, 7]))
    starts = torch.tensor([20, 3, 15, 0, 9, 24, 5, 14])  # none is in the third piece
    known, count = torch.randn(1, 4, len(piece), 8), 6
    queries, drafted = torch.randn(1, 6, count, 8), [torch.randn(1, 4, n, 8) for n in (8, count)]
    at = starts[:count, None]
    before = (piece == piece[at]) & (torch.arange(len(piece)) <= at)
    visible = torch.cat([before, *[torch.eye(count, dtype=torch.bool)] * 2], dim=1)
    keys, values = torch.cat([known, *(own[:, :, :count] for own in drafted)], 2).chunk(2, 1)
    expected = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
    torch.testing.assert_close(PiecewiseAttention(known, piece, starts)(queries, drafted), expected)


def test_a_killed_run_goes_on_to_the_same_head(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_SHARD_TOKENS", 1200)
    monkeypatch.setattr(taps, "_GROUP_BYTES", 1)
    check_resuming(checkpoint, tmp_path, kind="eagle3", tokens=2400, epochs=2)
    assert {path.name[:5] for path in tmp_path.glob("resumed.data/*")} == {"shard"}


def test_a_run_begun_by_another_version_trains_anew(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "_SAVE_EVERY_SECONDS", -1)
    options = {"kind": "eagle3", "tokens": 1500}
    run(checkpoint, tmp_path / "whole", **options)
    with killed_after(Fitting, "step", 1), pytest.raises(KeyboardInterrupt):
        run(checkpoint, tmp_path / "resumed", **options)
    record = torch.load(path := tmp_path / "resumed.data" / "progress.pt")
    del record["fitting"]["student"]["correction.weight"]
    torch.save(record, path)
    run(checkpoint, tmp_path / "resumed", **options)
    heads = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "resumed")]
    assert heads[0] == heads[1]


@pytest.mark.slow
def test_taps_stay_within_their_room_on_disk(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(data, "_SHARD_TOKENS", 300)
    monkeypatch.setattr(taps, "_MOST_BYTES", 1_000_000)
    monkeypatch.setattr(train, "discard_taps", lambda folder: None)
    run(checkpoint, tmp_path / "head", kind="eagle3", tokens=1500)
    sizes = [path.stat().st_size for path in tmp_path.glob("head.data/taps-*")]
    assert 0 < len(sizes) < len([*tmp_path.glob("head.data/shard-*")]) and sum(sizes) < 1_050_000


def test_long_prompts_with_few_answers_train_in_bounded_memory(checkpoint, tmp_path, monkeypatch):
    for module in (selfplay, taps):
        monkeypatch.setattr(module, "MOST_TAPPED_BYTES", 300_000)
    monkeypatch.setattr(data, "_SHARD_TOKENS", 150)
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda: True)
    (prompts := tmp_path / "prompts.txt").write_text("x" * 100)
    with (
        mock.patch.object(taps, "write_shard", side_effect=AssertionError),
        mock.patch.object(taps, "laid_end_to_end", wraps=taps.laid_end_to_end) as joined,
    ):
        run(checkpoint, tmp_path / "head", kind="eagle3", data=prompts, tokens=450)
    assert 0 < max(sum(s.nbytes for s in call.args[1]) for call in joined.call_args_list) < 400_000


def test_it_is_saved_as_specforge_saves_one(trained):
    config = json.loads((trained[0] / "config.json").read_text())
    tensors = load_file(trained[0] / "model.safetensors")
    assert config["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config["eagle_aux_hidden_state_layer_ids"] == TAPS
    assert "--kind eagle3" in config["redraft"]["command"]
    in_layer = [
        *("hidden_norm", "input_layernorm", "post_attention_layernorm"),
        *(f"self_attn.{name}_proj" for name in "qkvo"),
        *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
    ]
    modules = ["fc", "norm", "lm_head", *(f"midlayer.{name}" for name in in_layer)]
    assert tensors.keys() == {"d2t", "t2d", *(f"{name}.weight" for name in modules)}
    kept = torch.arange(config["draft_vocab_size"]) + tensors["d2t"]
    assert tensors["t2d"].nonzero()[:, 0].equal(kept)


def test_released_shards_train_one_though_they_hold_no_prompts(tmp_path):
    shards = shutil.copytree(RELEASES[0] / "shards", tmp_path / "data")
    before = {path: path.read_bytes() for path in shards.iterdir()}
    flags = ("--kind", "eagle3", "--data-dir", shards, "--tokens", 100, "--out", tmp_path / "head")
    for epochs in (1, 8):  # the second run replaces the first's head
        ran = redraft_command("train", RELEASES[0] / "checkpoint", *flags, "--epochs", epochs)
        assert ran.status == 0 and "Next: redraft build" in ran.out
    folder = engines.build(RELEASES[0] / "checkpoint", tmp_path / "e", "torch", tmp_path / "head")
    assert first_draft_acceptance(folder) > 0.11  # An untrained head gets 0.05.
    assert {path: path.read_bytes() for path in shards.iterdir()} == before


def test_build_warns_of_a_head_trained_for_other_weights(trained, tmp_path, capsys):
    other = tiny.save(tiny.random_model(seed=1), tmp_path / "other")
    redraft.build(other, tmp_path / "engine", backend="torch", drafter=trained[0])
    assert "trained for other weights" in capsys.readouterr().err


def test_apples_format_is_refused_for_it():
    with pytest.raises(RedraftError, match="--apple-format is a format of ReDrafters"):
        TrainingOptions("model", kind="eagle3", apple_format=True)

import json
import shutil
from unittest import mock

import pytest
import torch

import redraft
from redraft import RedraftError, SamplingParams
from redraft.checkpoints.drafters.redrafter_files import StoredDrafter
from redraft.checkpoints.hub import locate
from redraft.runtime.request_state import RequestState
from redraft.training import data, hardware
from redraft.training.corpus import Corpus, answers_of
from redraft.training.fitting import Fitting
from redraft.training.journal import Journal
from redraft.training.selfplay import SelfPlay
from redraft.training.shards import Shard, read_shard, write_shard
from redraft.training.students.redrafter_student import ReDrafterDesign, ReDrafterStudent
from tests.support import engines, reference, tiny
from tests.support.training import check_resuming, run


def fingerprint(folder):
    return StoredDrafter(locate(str(folder))).provenance.base_fingerprint


@pytest.fixture(scope="module")
def trained(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "drafter"
    return out, run(checkpoint, out, epochs=10)


@pytest.fixture
def data_dir(trained, tmp_path):
    return shutil.copytree(trained[0].with_name("drafter.data"), tmp_path / "data")


def test_training_raises_acceptance_in_the_engine(checkpoint, trained, data_dir, tmp_path):
    with mock.patch.object(Fitting, "batches", lambda self: []):
        untrained = run(checkpoint, tmp_path / "untrained", data_dir=data_dir)
    rates = []
    for drafter in (tmp_path / "untrained", trained[0]):
        folder = engines.build(checkpoint, tmp_path / "engine", "torch", drafter)
        params = SamplingParams(max_tokens=12, ignore_eos=True, tree_size=8)
        results = engines.open_engine(folder, "torch").generate(
            tiny.random_prompts([20] * 12), params
        )
        rates.append(sum(result.stats.tokens_per_step for result in results) / 12)
    assert rates[0] < 1.2 and rates[1] > 1.6
    assert untrained.tokens_per_step[8] < 1.2 and trained[1].tokens_per_step[8] > 1.6


@pytest.mark.slow
def test_fitting_in_bf16_learns_as_much_as_in_fp32(checkpoint, data_dir, tmp_path):
    rates, weights = [], set()
    for in_bf16 in (False, True):
        with mock.patch.object(hardware, "has_fast_bf16", return_value=in_bf16):
            score = run(checkpoint, tmp_path / "drafter", data_dir=data_dir, epochs=4)
        rates.append(score.tokens_per_step[8])
        weights.add((tmp_path / "drafter/model.safetensors").read_bytes())
    assert len(weights) == 2
    assert rates[0] > 1.4 and rates[1] == pytest.approx(rates[0], rel=0.05)


def test_a_student_computes_what_its_drafter_drafts(model, trained, data_dir):
    corpus = Corpus(sorted(data_dir.glob("shard*")), fingerprint(trained[0]), tiny.VOCAB_SIZE)
    data, embedding = corpus.held_out, model.model.embed_tokens.weight.detach()
    config = ReDrafterDesign(draft_vocab_size=100, depth=3)
    student = ReDrafterStudent(
        config, embedding, model.lm_head.weight.detach(), corpus.token_counts, data
    )
    drafter = student.to_drafter()
    found = drafter.propose(
        data.hidden[:1, None].float(),
        data.tokens[:1],
        embedding.__getitem__,
        torch.zeros(1, 3, 100),
        2,
    )
    path = found.paths[0, -1]
    forced = Shard(path, data.hidden[:4], torch.zeros(4, dtype=torch.long))
    columns = torch.searchsorted(drafter.vocabulary, path[1:])
    logits = torch.cat(list(student(forced, torch.tensor([0])))).detach()
    assert logits.log_softmax(-1)[range(3), columns].sum().item() == pytest.approx(
        float(found.scores[0, -1]), abs=1e-3
    )


def test_training_computes_what_the_engine_computes(model, checkpoint, data_dir, tmp_path):
    with mock.patch.object(
        ReDrafterStudent, "to_drafter", autospec=True, side_effect=ReDrafterStudent.to_drafter
    ) as end:
        run(checkpoint, tmp_path / "drafter", data_dir=data_dir)
    (student,), (prompt,) = end.call_args.args, tiny.random_prompts([20])
    folder = engines.build(
        checkpoint, tmp_path / "engine", "torch", tmp_path / "drafter", beams=1, max_nodes=4
    )
    with (
        redraft.Engine(folder) as engine,
        mock.patch.object(
            RequestState, "accept", autospec=True, side_effect=RequestState.accept
        ) as accept,
    ):
        (done,) = engine.generate([prompt], SamplingParams(max_tokens=1, tree_size=4))
        drafted = engines.drafted_scores(engine, accept.call_args.args[0])

    hidden = model.model(torch.tensor([prompt])).last_hidden_state[0, -1:].expand(4, -1)
    path, scores = Shard(torch.tensor(done.token_ids * 4), hidden, torch.zeros(4)), [0.0]
    for depth, logits in zip((1, 2, 3), student(path, torch.tensor([0])), strict=False):
        score, column = logits[0].log_softmax(-1).max(-1)
        path.tokens[depth] = student.drafter.vocabulary[column]  # which the next depth reads
        scores.append(scores[-1] + score.item())
    # The drafter's file is in fp16.
    assert drafted == pytest.approx(scores, abs=0.02)


def test_a_cut_copy_of_a_held_out_answer_is_not_trained_on(tmp_path):
    answers = [torch.arange(n, n + length) for length in (30, 20) for n in range(25)]
    numbers = torch.cat([torch.full_like(tokens, n) for n, tokens in enumerate(answers)])
    shard = Shard(torch.cat(answers), torch.zeros(len(numbers), 2), numbers)
    write_shard(path := tmp_path / "shard", shard, "model")
    corpus = Corpus([path], "model", 64)
    held, learnt = (
        {int(tokens[0]) for tokens in answers_of(part)}
        for part in (corpus.held_out, corpus.load([path]))
    )
    assert len(held) == 2 and learnt == {*range(25)} - held


@mock.patch.object(hardware, "has_fast_bf16", lambda: False)  # the reference is in fp32
def test_the_answers_to_a_users_prompts_are_the_models_own(model, checkpoint, tmp_path):
    (tmp_path / "prompts.txt").write_text("abc\n\nabc\n" + "x" * 500)
    run(
        checkpoint,
        tmp_path / "drafter",
        data=tmp_path / "prompts.txt",
        tokens=1500,
        apple_format=True,
    )
    (path,) = tmp_path.glob("drafter.data/prompts-*/shard*")
    shard = read_shard(path, fingerprint(tmp_path / "drafter"))
    expected = reference.greedy(model, [tiny.TURN, *b"abc", tiny.TURN], 12)
    answers = [answer.tolist() for answer in answers_of(shard)]
    assert (
        sum(answer[:12] == expected for answer in answers) > len(answers) / 8
    )  # one in four is greedy
    corpus = Corpus([path], fingerprint(tmp_path / "drafter"), tiny.VOCAB_SIZE)
    assert corpus.tokens + len(corpus.held_out.tokens) == sum(map(len, set(map(tuple, answers))))
    assert (
        "draft_vocab_size"
        not in json.loads((tmp_path / "drafter/config.json").read_text())["redraft"]
    )


def test_greedy_answers_written_in_bf16_follow_their_stored_states(model, checkpoint, tmp_path):
    with mock.patch.object(hardware, "has_fast_bf16", return_value=True):
        run(checkpoint, tmp_path / "drafter", tokens=3000)
    (path,) = tmp_path.glob("drafter.data/shard*")
    shard = read_shard(path, fingerprint(tmp_path / "drafter"))
    head = model.lm_head.weight.bfloat16().float()
    agreed = (shard.hidden.float() @ head.T).argmax(-1) == shard.tokens
    exact = shard.answer.bincount(agreed.float()) == shard.answer.bincount()
    assert exact.float().mean() > 0.15  # one in four is greedy


@pytest.mark.parametrize("in_bf16", [False, True])
def test_a_killed_run_goes_on_to_the_same_drafter(checkpoint, tmp_path, monkeypatch, in_bf16):
    monkeypatch.setattr(hardware, "has_fast_bf16", lambda: in_bf16)
    monkeypatch.setattr(data, "_SHARD_TOKENS", 800)
    check_resuming(checkpoint, tmp_path, tokens=1600)


def test_a_shard_that_was_deleted_in_mid_run_is_made_again(checkpoint, tmp_path):
    with (
        mock.patch.object(Fitting, "step", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        run(checkpoint, tmp_path / "drafter", tokens=500)
    (shard,) = tmp_path.glob("drafter.data/shard*")
    shard.unlink()
    run(checkpoint, tmp_path / "drafter", tokens=500)
    assert shard.exists()


def test_minutes_end_a_run_that_has_no_other_bound(checkpoint, tmp_path):
    run(checkpoint, tmp_path / "drafter", tokens=None, minutes=0.02, epochs=10**6)
    assert fingerprint(tmp_path / "drafter")


def test_the_time_can_run_out_while_long_prompts_are_read(checkpoint, tmp_path, monkeypatch):
    (prompts := tmp_path / "prompts.txt").write_text("x" * 100)
    monkeypatch.setattr(data, "_SHARD_TOKENS", 100)
    with mock.patch.object(SelfPlay, "_forward", autospec=True, side_effect=SelfPlay._forward) as f:
        # A step takes a second, so 126 are allowed, and the first shard needs about 104.
        monkeypatch.setattr(Journal, "seconds", property(lambda self: f.call_count))
        run(checkpoint, tmp_path / "drafter", data=prompts, tokens=None, minutes=3)
    assert f.call_count == 126 and len([*tmp_path.glob("drafter.data/*/shard*")]) == 1


def test_build_warns_of_a_drafter_trained_for_other_weights(trained, tmp_path, capsys):
    other = tiny.save(tiny.random_model(seed=1), tmp_path / "other")
    redraft.build(other, tmp_path / "engine", backend="torch", drafter=trained[0], draft_len=6)
    said = capsys.readouterr().err
    assert "trained for other weights" in said and "trained 4 tokens deep" in said


def test_what_would_lose_files_or_mix_data_is_refused(checkpoint, trained, data_dir, tmp_path):
    with pytest.raises(RedraftError, match="holds more than a drafter"):
        run(checkpoint, data_dir)
    with pytest.raises(RedraftError, match="inside --out"):
        run(checkpoint, tmp_path / "drafter", data_dir=tmp_path / "drafter/data")
    (path,) = data_dir.glob("shard*")
    write_shard(path, read_shard(path, fingerprint(trained[0])), "another model")
    with pytest.raises(RedraftError, match="written by another model"):
        run(checkpoint, tmp_path / "drafter", data_dir=data_dir)


@pytest.mark.parametrize(
    ("options", "rows"),
    [({}, 192), ({"minutes": 30}, 64), ({"tokens": 6000}, 64), ({"data": "prompts.txt"}, 64)],
)
def test_only_a_long_run_of_its_own_prompts_writes_many_answers_at_once(
    checkpoint, tmp_path, monkeypatch, options, rows
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text("hello")
    with (
        mock.patch.object(SelfPlay, "_pick", side_effect=KeyboardInterrupt),
        mock.patch.object(SelfPlay, "_begin", autospec=True, side_effect=SelfPlay._begin) as begin,
        pytest.raises(KeyboardInterrupt),
    ):
        run(checkpoint, tmp_path / "drafter", **{"tokens": 50_000} | options)
    assert begin.call_count == rows

"""Damage to what training keeps on disk, and a user's file of any size."""

import hashlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from redraft import RedraftError
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.hub import locate
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.progress import Reporter
from redraft.training import train
from redraft.training.fitting import Fitting
from redraft.training.journal import Journal
from redraft.training.selfplay import SelfPlay
from redraft.training.shards import Shard, read_shard, write_shard
from redraft.training.user_prompts import UserPrompts
from tests.support import tiny
from tests.support.cli import redraft_command


def run(checkpoint, out, *flags):
    return redraft_command("train", checkpoint, "--out", out, "--tokens", 100, *flags)


@pytest.fixture(scope="module")
def finished(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert run(checkpoint, folder / "drafter").status == 0
    return folder


@pytest.fixture
def drafter(finished, tmp_path):
    """A good drafter, with its data beside it. No test may change it."""
    drafter = shutil.copytree(finished, tmp_path / "run") / "drafter"
    good = (drafter / "model.safetensors").read_bytes()
    yield drafter
    assert (drafter / "model.safetensors").read_bytes() == good


def flips(path, step=1):
    """Flip one bit at a time in the file."""
    good = path.read_bytes()
    for bit in range(0, 8 * len(good), step):
        at = bit // 8
        path.write_bytes(good[:at] + bytes([good[at] ^ 1 << bit % 8]) + good[at + 1 :])
        yield


def test_no_flipped_bit_changes_what_a_shard_holds(tmp_path):
    shard = Shard(torch.tensor([5, 6]).int(), torch.ones(2, 2).bfloat16(), torch.arange(2).int())
    write_shard(path := tmp_path / "shard", shard, "model")
    for _ in flips(path):
        try:
            found = read_shard(path, "model")
        except RedraftError as error:
            assert str(error).startswith((f"{path} is damaged", f"{path} comes from a newer"))
        else:
            assert all(map(torch.equal, found, shard))


def test_no_flipped_bit_changes_what_a_journal_holds(tmp_path):
    Journal(tmp_path, {}).save(state=torch.arange(50.0))
    for _ in flips(tmp_path / "progress.pt", step=13):
        try:
            assert Journal(tmp_path, {}).get("state").equal(torch.arange(50.0))
        except RedraftError as error:
            assert "progress.pt is damaged" in str(error)


@pytest.mark.parametrize(
    ("part", "value"),
    [("hidden", torch.nan), ("hidden", 1e38), ("tokens", -5), ("tokens", 4096), ("answer", 999)],
)
def test_an_impossible_value_in_a_shard_with_no_checksum(checkpoint, drafter, part, value):
    (path,) = drafter.parent.glob("*.data/shard*")
    tensors = load_file(path, backend="pread")
    tensors[part].view(-1)[7] = value
    fingerprint = Checkpoint(locate(str(checkpoint))).fingerprint
    save_file(tensors, path, {"format_version": "1", "model_fingerprint": fingerprint})
    ran = run(checkpoint, drafter)
    assert ran.status == 2 and f"{path} is damaged. Delete it" in ran.err


@pytest.mark.parametrize("value", [torch.nan, 1e6])  # fp16 has no room for the second
def test_a_drafter_that_is_not_finite_replaces_none(checkpoint, drafter, monkeypatch, value):
    def diverge(fitting, *arguments):
        fitting.student.drafter.rnn_u.weight.data[0, 0] = value

    monkeypatch.setattr(train, "_SAVE_EVERY_SECONDS", -1)
    with mock.patch.object(Fitting, "step", diverge):
        ran = run(checkpoint, drafter)
    assert ran.status == 2 and "so no drafter was written" in ran.err
    assert run(checkpoint, drafter).status == 0  # from the start, not from those weights


def test_a_model_that_computes_no_numbers_is_named(tmp_path):
    model = tiny.random_model()
    model.model.norm.weight.data[0] = torch.nan
    ran = run(tiny.save(model, tmp_path / "model"), tmp_path / "drafter")
    assert ran.status == 2 and "model computes hidden states that are huge or not" in ran.err
    assert not [*tmp_path.rglob("shard*")]


def test_a_short_run_tokenizes_and_keeps_little_of_a_long_file(checkpoint, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("".join(f"{n}\n" for n in range(20_000)))
    with (
        mock.patch.object(
            Tokenizer, "encode_turns", autospec=True, side_effect=Tokenizer.encode_turns
        ) as encode,
        mock.patch("redraft.training.data.SelfPlay", wraps=SelfPlay) as play,
    ):
        ran = run(checkpoint, tmp_path / "drafter", "--data", path)
    numbers = [int(bytes([*tokens[1:-1]])) for tokens in play.call_args.args[4]]
    assert ran.status == 0 and encode.call_count < 600 and len(numbers) == 67
    assert {number // 5000 for number in numbers} == {0, 1, 2, 3}  # from all over the file
    assert f"Reading the prompts in {path} ...\n  2" in ran.err


def take(checkpoint, path, tokens=100):
    prompts = UserPrompts(path, Tokenizer(checkpoint), 256, tokens, Reporter(quiet=True))
    return prompts.take(path.with_name("data"))


def test_the_folder_follows_the_prompts_and_the_template_alone(checkpoint, tmp_path):
    lines, path = [str(n) for n in range(300)], tmp_path / "prompts"
    path.write_text("\n".join(lines))
    _, folder = take(checkpoint, path)
    path.write_text(json.dumps([{"prompt": line} for line in lines]))
    assert take(checkpoint, path, tokens=10**6)[1] == folder
    tiny.byte_tokenizer(f"!{tiny.TEMPLATE}").save_pretrained(tmp_path / "other")
    assert take(tmp_path / "other", path)[1] != folder
    path.write_text("\n".join(lines[:-1]))
    assert take(checkpoint, path)[1] != folder


def test_the_one_short_prompt_among_long_ones_is_found(checkpoint, tmp_path):
    (path := tmp_path / "p").write_text("".join(f"{n:0200}\n" for n in range(300)) + "a")
    assert [[*tokens] for tokens in take(checkpoint, path)[0]] == [[tiny.TURN, 97, tiny.TURN]]


@pytest.mark.parametrize("piped", [False, True])
def test_a_folder_named_by_an_earlier_release_is_found(checkpoint, tmp_path, piped):
    lines, path = [str(n) for n in range(200)], tmp_path / "prompts"
    tokens = [[tiny.TURN, *line.encode(), tiny.TURN] for line in lines]
    older = (
        tmp_path / f"data/prompts-{hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:12]}"
    )
    older.mkdir(parents=True)
    text = "\n".join([*lines, lines[0], "x" * 500])
    if piped:
        reader, writer = os.pipe()
        with os.fdopen(writer, "w") as pipe:
            pipe.write(text)
        path.symlink_to(f"/dev/fd/{reader}")
    else:
        path.write_text(text)
    assert take(checkpoint, path)[1] == older

    (path := tmp_path / "again").write_text(text)
    with mock.patch.object(UserPrompts, "_older_folder_name", side_effect=AssertionError):
        assert take(checkpoint, path)[1] == older  # with no need to tokenize it all again
    path.write_text("other prompts")
    assert take(checkpoint, path)[1] != older

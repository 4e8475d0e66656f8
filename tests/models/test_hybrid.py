"""Recurrent layers: their maths on a tree, and their states as requests come and go."""

import itertools

import pytest
import torch

from redraft import RedraftError, SamplingParams
from redraft.checkpoints.checkpoint import open_model
from redraft.models import delta_net
from redraft.models.forward_context import DecoderInputs
from redraft.plugins.context import Packing
from redraft.training import data
from tests.support import engines, families, heads, reference, tiny
from tests.support.cli import redraft_command


@pytest.fixture(scope="module")
def model():
    return families.random_model("qwen3_5_text")


@pytest.fixture(scope="module")
def checkpoint(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("hybrid"))


def test_the_system_is_solved_when_every_key_is_the_same():
    """A power series would have terms of 2^127 here."""
    size = delta_net.LONGEST_CHUNK
    system = torch.ones(size, size).tril() * 0.99
    found = delta_net._inverse(system[None, None, None], torch.arange(size)[None])[0, 0, 0]
    torch.testing.assert_close(found, system.fill_diagonal_(1).double().inverse().float())


@torch.no_grad()
def test_a_row_with_no_tokens_may_follow_a_chunk(model, checkpoint):
    """A GPU pads a batch with such rows. Their cells all repeat the chunk's last token."""
    source = open_model(str(checkpoint))
    decoder = source.load_decoder(8, torch.float32, torch.device("cpu"))
    alone = DecoderInputs.of_text(torch.arange(5))
    starts, sizes = torch.tensor([[0, 5], [5, 0]])
    packing = Packing.of(starts, sizes, alone.packing.rows, torch.arange(5))
    padded = alone._replace(packing=packing, cache_lengths=torch.zeros(2, dtype=torch.long))
    caches = [spec.empty(torch.zeros(()), 2, 8) for spec in source.config.decoder.caches]
    expected = model.model(alone.tokens[None]).last_hidden_state[0]
    torch.testing.assert_close(decoder(padded, caches).hidden, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("backend", ["torch", pytest.param(engines.DOUBLE, marks=pytest.mark.slow)])
def test_states_follow_their_requests(backend, tmp_path):
    """Through chunks, moves between rows, padded rows, preemption and a processor's own path."""
    model = families.random_model("qwen3_5_moe_text")  # whose layers other tests trace too
    checkpoint = tiny.save(model, tmp_path / "model")
    drafter = families.save_drafter(model, tmp_path / "drafter")
    options = {"kv_cache": "paged", "cache_memory": 10 * 4096e-9 * 1.001, "chunk": 16}
    folder = engines.build(checkpoint, tmp_path / "engine", backend, drafter, **options)
    prompts = tiny.random_prompts([1, 2, 17, 33, 40, 5])
    prompts.append(prompts[4])
    sizes, counts = itertools.cycle([8, None, 1, 3]), [30, 7, 30, 12, 20, 25, 9]
    params = [SamplingParams(max_tokens=n, ignore_eos=True, tree_size=next(sizes)) for n in counts]
    expected = [reference.greedy(model, *case) for case in zip(prompts, counts, strict=True)]
    banned = SamplingParams(max_tokens=9, ignore_eos=True, banned_token_ids=expected[2][3:5])

    def ban(tokens, logits):
        return logits.index_fill(0, torch.tensor(banned.banned_token_ids), -torch.inf)

    prompts.append(prompts[2])
    params.append(SamplingParams(max_tokens=9, ignore_eos=True, logits_processors=[ban]))
    expected.append(reference.generate(model, prompts[2], banned))
    with engines.open_engine(folder, backend) as engine:
        results = engine.generate(prompts, params)
    assert [result.token_ids for result in results] == expected
    assert any(result.stats.cached_tokens for result in results)


def test_it_does_not_draft(checkpoint, tmp_path):
    for drafter in ("self", checkpoint):
        with pytest.raises(RedraftError, match="cannot take a wrong guess back"):
            engines.build(checkpoint, tmp_path / "engine", "torch", drafter)


def test_its_training_data_is_what_transformers_computes(model, checkpoint, monkeypatch):
    monkeypatch.setattr("redraft.training.selfplay._ROWS", 2)
    monkeypatch.setattr("redraft.training.selfplay.ANSWER_TOKENS", 5)
    monkeypatch.setattr("redraft.training.hardware.has_fast_bf16", lambda: False)
    source = open_model(str(checkpoint))
    play = data._self_play(source, source.load_tokenizer(), [[7, 8, 9], [4]], ())
    shard, prompts, _ = play.write_shard(0, 30, lambda count: True)
    assert len(prompts.prompt_lengths) > 4  # so rows were used again
    for index, prompt in enumerate(prompts.prompt_tokens.split(prompts.prompt_lengths.tolist())):
        text = torch.cat([prompt, shard.tokens[own := shard.answer == index]]).long()
        expected = model.model(text[None, :-1]).last_hidden_state[0, len(prompt) - 1 :]
        # A shard holds them in bf16.
        torch.testing.assert_close(shard.hidden[own].float(), expected, atol=1e-4, rtol=2**-8)


@pytest.mark.slow
def test_a_head_is_trained_for_it_and_the_tools_run(checkpoint, tmp_path):
    flags = ("--kind", "eagle3", "--tokens", 2000, "--epochs", 8, "--out", tmp_path / "head")
    assert redraft_command("train", checkpoint, *flags).status == 0
    options = {"max_seq_len": 256, "quantize": "int4"}
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", tmp_path / "head", **options)
    assert heads.accepted_tokens(folder) > 10  # 2 after 300 tokens of training
    for command in (["verify", "--max-tokens", 6], ["verify", "--layers"], ["inspect", "--json"]):
        ran = redraft_command(command[0], folder, *command[1:])
        assert ran.status == 0, ran

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.drafters.provenance import Provenance
from redraft.checkpoints.drafters.redrafter_files import StoredDrafter, save_drafter
from redraft.checkpoints.hub import locate
from redraft.errors import CheckpointError
from redraft.models.drafters.redrafter import ReDrafter, ReDrafterConfig
from redraft.models.weights import fill
from tests.support.tiny import HIDDEN, VOCAB_SIZE


def write_apple_checkpoint(folder, rnn, exit_dim):
    shapes = {"lm_head.2.weight": (VOCAB_SIZE, exit_dim)}
    for i in range(2):
        shapes |= {
            f"lm_head.{i}.linear.weight": (exit_dim, exit_dim),
            f"lm_head.{i}.linear.bias": (exit_dim,),
        }
    if exit_dim != 2 * HIDDEN:
        shapes |= {"input_proj.weight": (exit_dim, 2 * HIDDEN), "input_proj.bias": (exit_dim,)}
    config = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": HIDDEN,
        "exit_dim": exit_dim,
        "num_draft_layers": 2,
    }
    if rnn:
        config["rnn"] = True
        shapes |= {
            "rnn_u.weight": (HIDDEN, HIDDEN),
            "rnn_u.bias": (HIDDEN,),
            "rnn_w.weight": (HIDDEN, HIDDEN),
        }
    torch.manual_seed(0)
    weights = {name: (0.2 * torch.randn(shape)).half().float() for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "recurrent_drafting_drafter"})
    )
    return weights


def load(folder, checkpoint):
    stored = StoredDrafter(locate(str(folder)))
    weights = stored.weights(Checkpoint(locate(str(checkpoint))))
    return fill(ReDrafter(stored.config), weights.items()).float()


def plain_logprobs(w, embedding, hidden, path):
    state = torch.zeros(HIDDEN)
    for token in path:
        if "rnn_u.weight" in w:
            state = F.silu(
                w["rnn_w.weight"] @ embedding[token] + w["rnn_u.weight"] @ state + w["rnn_u.bias"]
            )
        else:
            state = state + embedding[token]
    z = torch.cat([hidden, state])
    if "input_proj.weight" in w:
        z = w["input_proj.weight"] @ z + w["input_proj.bias"]
    for i in range(2):
        z = z + F.silu(w[f"lm_head.{i}.linear.weight"] @ z + w[f"lm_head.{i}.linear.bias"])
    return (w["lm_head.2.weight"] @ z).log_softmax(-1).tolist()


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("rnn", "exit_dim"), [(True, 2 * HIDDEN), (True, 48), (False, 2 * HIDDEN), (False, 48)]
)
def test_an_apple_checkpoint_drafts_as_plain_beam_search(
    tmp_path, checkpoint, rnn, exit_dim, beams
):
    weights = write_apple_checkpoint(tmp_path, rnn, exit_dim)
    embedding, hidden, roots = torch.randn(VOCAB_SIZE, HIDDEN), torch.randn(2, 1, HIDDEN), [5, 9]
    noise = torch.zeros(2, 3, VOCAB_SIZE)
    found = load(tmp_path, checkpoint).propose(
        hidden, torch.tensor(roots), embedding.__getitem__, noise, beams
    )
    for row, root in enumerate(roots):
        expected = live = [(0.0, [root])]
        for _ in range(3):
            grown = [
                (score + logprob, [*path, token])
                for score, path in live
                for token, logprob in enumerate(
                    plain_logprobs(weights, embedding, hidden[row, 0], path)
                )
            ]
            live = sorted(grown, reverse=True)[:beams]
            expected = expected + live
        assert [p[p >= 0].tolist() for p in found.paths[row]] == [path for _, path in expected]
        assert found.scores[row].tolist() == pytest.approx([s for s, _ in expected], abs=1e-3)


@pytest.mark.parametrize("rnn", [True, False])
def test_apples_format_is_written_as_it_was_read(tmp_path, checkpoint, rnn):
    weights = write_apple_checkpoint(tmp_path, rnn, 48)
    save_drafter(load(tmp_path, checkpoint), tmp_path / "copy", Provenance())
    written = {
        name: w.float() for name, w in load_file(tmp_path / "copy/model.safetensors").items()
    }
    torch.testing.assert_close(written, weights, rtol=0, atol=0)


def test_a_compact_drafter_takes_its_head_from_the_model(tmp_path, checkpoint, model):
    drafter = ReDrafter(ReDrafterConfig(VOCAB_SIZE, HIDDEN, HIDDEN, 1, True, 3))
    drafter.vocabulary = torch.tensor([4, 90, 200])
    save_drafter(drafter, tmp_path, Provenance(trained_depth=4), compact=True)
    assert torch.equal(load(tmp_path, checkpoint).head.weight, model.lm_head.weight[[4, 90, 200]])

    drafter.vocabulary = torch.tensor([4, 90, VOCAB_SIZE])
    save_drafter(drafter, tmp_path, Provenance(), compact=True)
    with pytest.raises(CheckpointError, match="vocabulary tensor"):
        load(tmp_path, checkpoint)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rnn": False}, "holds the tensor rnn_u"),
        ({"num_draft_layers": 3}, r"lacks the tensor lm_head\.2\.linear"),
        ({"exit_dim": "48"}, "needs exit_dim"),
        ({"redraft": {"format_version": 2}}, "newer redraft"),
        ({"model_type": "llama"}, "not a ReDrafter"),
    ],
)
def test_a_drafter_that_does_not_fit_its_config_is_refused(tmp_path, checkpoint, change, message):
    write_apple_checkpoint(tmp_path, True, 48)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path, checkpoint)

"""A bundled drafter serves the fine-tunes of its model too."""

import copy

import pytest
import torch

import redraft
from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.drafters import redrafter_files
from redraft.checkpoints.hub import locate
from redraft.format.manifest import Manifest
from tests.support import tiny


@pytest.fixture(autouse=True)
def bundle(model, checkpoint, tmp_path, monkeypatch):
    made_for = redrafter_files.Provenance(
        "acme/tiny", Checkpoint(locate(str(checkpoint))).fingerprint
    )
    redrafter_files.save_drafter(tiny.bigram_drafter(model), tmp_path / "bundle" / "tiny", made_for)
    monkeypatch.setattr(redrafter_files, "BUNDLED", tmp_path / "bundle")


@torch.no_grad()
def fine_tuned(model):
    tuned, rng = copy.deepcopy(model), torch.Generator().manual_seed(0)
    for weight in tuned.parameters():
        weight.mul_(1 + 0.05 * torch.randn(weight.shape, generator=rng))
    return tuned


@pytest.mark.parametrize(
    ("change", "asked", "kind", "said"),
    [
        (lambda model: model, "auto", "redrafter", "the bundled ReDrafter\n"),
        (fine_tuned, "auto", "redrafter", "ReDrafter of acme/tiny, which predicts"),
        (lambda _: tiny.random_model(seed=1), "auto", "ngram", "Drafter: ngram"),
        (lambda _: tiny.random_model(seed=1), "bundled", "redrafter", "which predicts"),
    ],
    ids=["its own model", "a fine-tune", "a stranger", "a stranger, on request"],
)
def test_which_models_get_it(model, tmp_path, capsys, change, asked, kind, said):
    source = tiny.save(change(model), tmp_path / "model")
    manifest = Manifest.read(redraft.build(source, tmp_path / "e", backend="torch", drafter=asked))
    assert manifest.drafter_kind == kind and said in capsys.readouterr().err
    assert manifest.recipe.drafter == {"redrafter": "bundled"}.get(kind, kind)


def test_a_model_of_other_sizes_is_refused_it(tmp_path):
    source = tiny.save(tiny.random_model(hidden_size=32), tmp_path / "model")
    with pytest.raises(redraft.RedraftError, match="No bundled drafter has the hidden size"):
        redraft.build(source, tmp_path / "e", backend="torch", drafter="bundled")

"""A config that transformers loads is built as transformers runs it."""

import json
import shutil

import pytest
import torch
import transformers

import redraft
from redraft.checkpoints import config
from redraft.checkpoints.drafters.draft_head_keys import checked_keys
from tests.support import engines, families, reference, tiny

TEXT = tiny.random_prompts([255])[0]  # as long as the model goes
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
FOREIGN = {name: "gelu" if "activation" in name else 3 for name in config._FOREIGN_VALUES}


@pytest.mark.parametrize(
    ("family", "changes", "ignored"),
    [
        ("qwen3", {"rope_scaling": YARN | {"attn_factor": 0.88}}, ["rope_scaling's attn_factor"]),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, []),
        (
            "llama",
            {"rope_scaling": {"type": "linear", "factor": 2.0, "odd": 1}},
            ["rope_scaling's odd"],
        ),
        *(
            (family, FOREIGN, [*FOREIGN])
            for family in config.FAMILIES
            if family not in (*families.CHANGES, "qwen3_vl_text")  # which has no class of its own
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_logits_match_and_each_ignored_key_is_named(tmp_path, capsys, family, changes, ignored):
    folder = tiny.save(tiny.random_model(family), tmp_path / "model", tokenizer=False)
    stored = json.loads((folder / "config.json").read_text())
    if "rope_scaling" in changes:
        stored["rope_theta"] = stored.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(stored | changes))
    out = redraft.build(folder, tmp_path / "e", backend="torch", drafter="none", max_seq_len=256)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert all(f"sets {key} to" in line for key, line in zip(ignored, warnings, strict=True))
    wanted = reference.raw_logits(transformers.AutoModelForCausalLM.from_pretrained(folder), TEXT)
    logits = engines.score(engines.open_engine(out, "torch"), TEXT).logits
    torch.testing.assert_close(logits, wanted, atol=1e-4, rtol=0)


def test_dynamic_scaling_stops_where_its_frequencies_would_begin_to_move(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint, tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    stored["rope_parameters"] |= {"rope_type": "dynamic", "factor": 4.0}
    (folder / "config.json").write_text(json.dumps(stored))
    with pytest.raises(redraft.RedraftError, match="made for 256 positions"):
        engines.build(folder, tmp_path / "e", "torch", max_seq_len=257)


def test_a_bad_entry_in_a_draft_heads_list_is_named():
    with pytest.raises(redraft.RedraftError, match=r": target_layer_ids\[1\] must be an integer"):
        checked_keys({"target_layer_ids": [1, -1]}, "dflash", "config.json")

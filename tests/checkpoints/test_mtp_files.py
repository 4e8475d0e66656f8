"""Finding a Qwen3.5 checkpoint's MTP head, and doing without one that cannot be used."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from redraft import RedraftError
from redraft.builder.drafting.selection import select_drafter
from redraft.checkpoints.checkpoint import open_model
from redraft.checkpoints.drafters.mtp_files import StoredMtpHead
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from tests.support import engines, mtp, published, tiny


@pytest.fixture(scope="module")
def dense():
    return mtp.random_model("qwen3_5_text")


@pytest.fixture(scope="module")
def experts():
    return mtp.random_model("qwen3_5_moe_text")


@pytest.fixture
def said(monkeypatch):
    messages = []
    monkeypatch.setattr(Reporter, "say", lambda self, message: messages.append(message))
    return messages


def head_weights(folder):
    stored = StoredMtpHead(open_model(str(folder)))
    stored.check()
    return stored.weights(stored.head_config(positions=4), max_seq_len=4)


def test_as_published_with_images_a_shard_of_its_own_and_each_expert_apart(experts, tmp_path):
    head = mtp.random_head(experts)
    expected = head_weights(mtp.save(experts, tmp_path / "stacked", head))

    prefix = "mtp.layers.0.mlp.experts"
    gates, ups = head.pop(f"{prefix}.gate_up_proj").chunk(2, dim=1)
    downs = head.pop(f"{prefix}.down_proj")
    for name, matrices in {"gate": gates, "up": ups, "down": downs}.items():
        head |= {f"{prefix}.{i}.{name}_proj.weight": x.clone() for i, x in enumerate(matrices)}
    folder = tiny.save(experts, tmp_path / "apart")
    (folder / "model.safetensors").rename(folder / "text.safetensors")
    save_file(head, folder / "mtp.safetensors")
    shards = dict.fromkeys(load_file(folder / "text.safetensors"), "text.safetensors")
    shards |= dict.fromkeys(head, "mtp.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    text_config = json.loads((folder / "config.json").read_text()) | mtp.KEYS
    config = {"model_type": "qwen3_5_moe", "text_config": text_config}
    (folder / "config.json").write_text(json.dumps(config))

    assert select_drafter("auto", open_model(str(folder)), Reporter(quiet=True)).kind == "mtp"
    torch.testing.assert_close(head_weights(folder), expected, atol=0, rtol=0)


def test_a_fine_tune_may_put_it_under_the_text_models_prefix(dense, tmp_path):
    head = mtp.random_head(dense)
    moved = {f"model.language_model.{name}": weight for name, weight in head.items()}
    weights = head_weights(mtp.save(dense, tmp_path, moved))
    assert weights["fc.weight"].equal(head["mtp.fc.weight"])


@pytest.mark.parametrize("is_quantized", [True, False])
def test_in_a_quantized_checkpoint(dense, is_quantized, tmp_path, said):
    """Qwen's FP8 files quantize the head's layer, and most other tools leave it as it was."""
    meant = published.gptq(dense, folder := tmp_path / "model")
    head = mtp.random_head(dense)
    if is_quantized:  # it gets the model's own layer
        head = {name: weight for name, weight in head.items() if ".layers." not in name}
        for name, tensor in load_file(folder / "model.safetensors").items():
            if ".layers.1." in name:
                head["mtp.layers.0." + name.partition(".layers.1.")[2]] = tensor
        down = meant.model.layers[1].mlp.down_proj.weight.detach()
    else:
        down = head["mtp.layers.0.mlp.down_proj.weight"]
    engine = engines.build(mtp.add_head(folder, head), tmp_path / "engine", "torch", "auto")
    stored = load_file(engine / "weights-00000.safetensors")
    torch.testing.assert_close(stored["drafter.mlp.down.weight"], down)
    assert any("MTP head's quantized matrices are expanded" in x for x in said) == is_quantized


def without_fc(head):
    return {name: weight for name, weight in head.items() if name != "mtp.fc.weight"}


@pytest.mark.parametrize(
    ("change", "keys", "cause"),
    [
        (lambda head: {}, {}, "have no MTP head"),
        (without_fc, {}, "lacks the tensor mtp.fc.weight"),
        (lambda head: head | {"mtp.fc_hidden.weight": torch.ones(1)}, {}, "mtp.fc_hidden.weight"),
        (lambda head: head | {"mtp.norm.weight": torch.ones(3)}, {}, "has shape"),
        (dict, {"mtp_num_hidden_layers": 2}, "sets mtp_num_hidden_layers to 2"),
        (dict, {"mtp_use_dedicated_embeddings": True}, "sets mtp_use_dedicated_embeddings"),
    ],
)
def test_auto_builds_without_a_head_that_mtp_refuses(dense, change, keys, cause, tmp_path, said):
    checkpoint = mtp.save(dense, tmp_path / "model", change(mtp.random_head(dense)), **keys)
    folder = engines.build(checkpoint, tmp_path / "engine", "torch", "auto")
    assert Manifest.read(folder).step["drafter"] is None
    assert any(message.startswith("No MTP head is used.") and cause in message for message in said)
    with pytest.raises(RedraftError, match=f"{cause}.* --drafter ngram builds without"):
        engines.build(checkpoint, tmp_path / "engine", "torch", "mtp")


def test_mtp_is_refused_where_the_config_has_no_head(checkpoint, dense, tmp_path):
    turned_off = mtp.save(dense, tmp_path / "model", mtp_num_hidden_layers=0)
    for model in (checkpoint, turned_off):
        with pytest.raises(RedraftError, match="--drafter mtp is for a Qwen3.5 checkpoint"):
            engines.build(model, tmp_path / "engine", "torch", "mtp")


def test_int8_is_refused_where_ranks_would_cut_its_blocks(dense, tmp_path):
    options = {"draft_quantize": "int8", "tp_size": 2}
    with pytest.raises(RedraftError, match="width of 96 to be a multiple of 64"):
        engines.build(mtp.save(dense, tmp_path / "m"), tmp_path / "e", "torch", "mtp", **options)

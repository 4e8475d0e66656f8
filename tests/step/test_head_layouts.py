"""Every published layout and flag of a head is honoured, or refused by name."""

import json
import shlex
from functools import partial
from itertools import accumulate

import pytest
import torch

import redraft
from redraft import RedraftError, SamplingParams
from redraft.format.manifest import Manifest
from tests.step.test_heads import FIXTURES, drafts_of, offer
from tests.support import engines, tiny
from tests.support.cli import redraft_command
from tests.support.heads import (
    AUTHORS,
    BLOCK,
    KEPT,
    LAYERS,
    SPECFORGE,
    Head,
    dflash,
    nvidia,
    speculators_dflash,
    speculators_eagle3,
)

DFlash = partial(Head, "dflash", taps=(1, 4), layers=2, tensors=())
ALL = ("embed_tokens", "lm_head", "d2t", "t2d")
IDS = "eagle_aux_hidden_state_layer_ids"
SLIDES = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FIRST_SLIDES = partial(DFlash, windows=(6, None))
FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
LEFT_OVER = {
    "model_type": "qwen2",
    "decoder_sparse_step": 1,
    "truncated_vocab_size": tiny.VOCAB_SIZE,
    "num_experts_per_tok": 8,
    "query_pre_attn_scalar": 256,
    "image_token_id": 7,
    "layer_types": ["linear_attention", "full_attention"] * (LAYERS // 2),
}
CASES = {
    "authors": (AUTHORS, Head(prefix="midlayer", file="pytorch_model.bin", tensors=ALL[1:])),
    "SpecForge": (SPECFORGE | {"rope_theta": 50}, Head(prefix="midlayer", theta=50)),
    "keys left over from the model": (SPECFORGE | LEFT_OVER, Head(prefix="midlayer")),
    "traits left over from the model": (
        SPECFORGE | {"model_type": "qwen3", "attention_bias": True},
        Head(prefix="midlayer"),
    ),
    "Qwen3's layer under Llama's name": (
        SPECFORGE | {"model_type": "qwen3"},
        Head(traits={"qwen3"}),
    ),
    "NVIDIA": (nvidia(**{IDS: [0, 3, 7]}), Head(taps=(1, 4, 8))),
    "NVIDIA, as listed": (nvidia(**{IDS: [0, 3, 8]}), Head(taps=(0, 3, 8))),
    "speculators": (
        speculators_eagle3(rope_parameters={"rope_theta": 50.0, "rope_type": "default"})
        | {IDS: [6, 1, 3]},
        Head(taps=(1, 3, 6), theta=50, tensors=ALL),
    ),
    "speculators' default": (
        speculators_eagle3() | {FLAGS[0]: None},
        Head(traits={FLAGS[0]}),
    ),
    **{flag: (SPECFORGE | {flag: True}, Head(traits={flag})) for flag in FLAGS},
    "three layers": (nvidia() | {"num_hidden_layers": 3}, Head(layers=3)),
    "qwen3": (speculators_eagle3(model_type="qwen3"), Head(traits={"qwen3"})),
    "bias": (SPECFORGE | {"attention_bias": True}, Head(traits={"bias"})),
    "the model's head": (nvidia() | {"draft_vocab_size": None}, Head(tensors=())),
    "rows of the model's head": (nvidia(), Head(tensors=("d2t",))),
    "narrower": (
        speculators_eagle3(hidden_size=32) | {"target_hidden_size": tiny.HIDDEN, "fc_norm": True},
        Head(width=32, tensors=ALL, traits={"fc_norm"}),
    ),
    "DFlash": (dflash(), DFlash()),
    "inner block_size": (dflash(block_size=BLOCK) | {"block_size": None}, DFlash()),
    "default taps": (dflash(target_layer_ids=None), DFlash(taps=(2, 6))),
    "one layer": (
        dflash(target_layer_ids=None) | {"num_hidden_layers": 1, "layer_types": None},
        DFlash(taps=(5,), layers=1),
    ),
    "tap L": (dflash(target_layer_ids=[2, 7]), DFlash(taps=(3, 8))),
    "speculators' DFlash": (speculators_dflash(), DFlash(tensors=ALL)),
    "sample_from_anchor": (
        speculators_dflash() | {"sample_from_anchor": True},
        DFlash(tensors=ALL[1:], traits={"sample_from_anchor"}),
    ),
    "window": (dflash() | SLIDES, FIRST_SLIDES(causal=(True, False))),
    "sliding_window_non_causal": (
        speculators_dflash(**SLIDES) | {"sliding_window_non_causal": True},
        FIRST_SLIDES(tensors=ALL),
    ),
    "causal": (dflash(causal=True), DFlash(causal=(True, True))),
    "is_causal": (dflash(causal=True) | SLIDES | {"is_causal": False}, FIRST_SLIDES()),
    "use_swa": (
        dflash(use_swa=True) | {"sliding_window": 6},
        DFlash(windows=(6, 6), causal=(True, True)),
    ),
}


@pytest.fixture(scope="module")
def deep_model():
    return tiny.random_model(num_hidden_layers=LAYERS)


@pytest.fixture(scope="module")
def build(deep_model, tmp_path_factory):
    folder = tiny.save(deep_model, tmp_path_factory.mktemp("deep"), tokenizer=False)
    return lambda head, **options: engines.build(
        folder, head.parent / "e", "torch", head, **options
    )


@pytest.mark.parametrize("case", CASES)
def test_it_drafts_what_the_plain_reference_does(case, deep_model, build, tmp_path, monkeypatch):
    config, head = CASES[case]
    depth = BLOCK - ("sample_from_anchor" not in head.traits)
    monkeypatch.setattr("redraft.backends.host_memory", lambda: 0)  # so no trial of the taps
    built = build(head.save(tmp_path / "h", config), beams=1, draft_len=depth, max_nodes=depth + 1)
    monkeypatch.undo()
    engine = engines.open_engine(built, "torch")
    offer(monkeypatch, lambda tokens: [])
    drafts = drafts_of(engine, monkeypatch)
    params = SamplingParams(max_tokens=3, ignore_eos=True, tree_size=depth + 1)
    engine.generate(tiny.random_prompts([11]), params)
    assert len(drafts) > 1
    for text, paths, scores in drafts:
        tokens, logprobs = head.draft(deep_model, text, depth)
        assert paths[depth] == [text[-1], *tokens]
        assert scores == pytest.approx([0, *accumulate(logprobs)], abs=1e-3)


PLAIN = {key: value for key, value in AUTHORS.items() if key != "draft_vocab_size"}
REFUSED = [
    (AUTHORS | {"hidden_size": 32}, "hidden size of 32, but .* has 64"),
    (AUTHORS | {"target_hidden_size": 32}, "hidden size of 32"),
    (AUTHORS | {"vocab_size": 300}, "vocabulary of 300"),
    (dflash() | {"num_target_layers": 36}, "layer count of 36"),
    (AUTHORS | {IDS: [1, 2, 9]}, r"taps \[1, 2, 9\], but .* has taps 0 to 8"),
    (dflash(target_layer_ids=[1, 8]), r"taps \[2, 9\]"),
    (AUTHORS | {"norm_twice": True}, "sets norm_twice"),
    (SPECFORGE | {"partial_rotary_factor": 0.5}, "sets partial_rotary_factor"),
    (AUTHORS | {"architectures": ["Eagle3Other"], "model_type": "deepseek_v3"}, "bad model_type"),
    (dflash(shift_label=True), "sets dflash_config.shift_label"),
    (speculators_dflash(hc_mult=4), "sets transformer_layer_config.hc_mult"),
    (nvidia(use_aux_hidden_state=False), "use_aux_hidden_state to False"),
    (nvidia(parallel_draft_step=2), "parallel_draft_step to 2"),
    (nvidia(use_mtp_layernorm=True), "use_mtp_layernorm"),
    (speculators_eagle3(model_type="deepseek_v3"), "model_type"),
    (SPECFORGE | {"use_sliding_window": True, "sliding_window": 8}, "sliding_window"),
    (AUTHORS | {"quantization_config": {"quant_method": "fp8"}}, "quantized head"),
    (AUTHORS | {"draft_vocab_size": 289}, "draft_vocab_size of 289"),
    (AUTHORS | {"head_dim": 7}, "head_dim|rotary"),
    (dflash(mask_token_id=288), "mask_token_id of 288"),
    (dflash(mask_token_id=None), "needs mask_token_id"),
    (dflash(use_swa=True), "needs sliding_window"),
    (dflash() | {"layer_types": ["full_attention"]}, "2 layer_types"),
    (dflash() | {"markov_rank": 256}, "for DSpark"),
    (speculators_dflash() | {"speculators_model_type": "dspark"}, "for DSpark"),
    (dflash() | {"architectures": ["DFlash2DraftModel"]}, "for DFlash2"),
    ({"model_type": "deepseek_v3", "num_nextn_predict_layers": 1}, "for MTP"),
    ({"medusa_num_heads": 5}, "for Medusa"),
    (PLAIN | {"bias": False}, "for EAGLE-1 or EAGLE-2"),
    ({"speculators_model_type": "eagle"}, "for EAGLE-1 or EAGLE-2"),
    (SPECFORGE | {"architectures": ["PEagleDraftModel"]}, "for P-EAGLE"),
]


def config_alone(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(("config", "message"), REFUSED, ids=[said for _, said in REFUSED])
def test_what_the_config_alone_refuses(build, tmp_path, config, message):
    with pytest.raises(RedraftError, match=message):
        build(config_alone(tmp_path / "h", config))


@pytest.mark.parametrize("config", [nvidia(), speculators_eagle3(), dflash(), speculators_dflash()])
def test_no_malformed_value_gives_a_traceback(build, tmp_path, config):
    for key in config:
        for value in ("x", -1, [[]], {"a": 1}):
            with pytest.raises(RedraftError):  # at the latest, for the lack of weights
                build(config_alone(tmp_path / "h", config | {key: value}))


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (AUTHORS, {"gate.weight": torch.ones(1)}, "holds the tensor gate.weight"),
        (AUTHORS, {"input_norm.weight": torch.ones(192)}, "holds the tensor input_norm.weight"),
        (AUTHORS, {"d2t": torch.full((KEPT,), 189)}, "d2t whose offsets lead outside"),
        (AUTHORS, {"d2t": torch.full((KEPT,), -1)}, "d2t whose offsets lead outside"),
        (AUTHORS, {"d2t": torch.zeros(3).long()}, "d2t, as 100 integers"),
        (AUTHORS, {"d2t": None}, "d2t, as 100 integers"),
        (AUTHORS | {"hidden_size": 32, "target_hidden_size": 64}, {}, "lacks .* embed_tokens"),
        (PLAIN, {}, "for EAGLE-1 or EAGLE-2"),
    ],
)
def test_what_the_tensors_refuse(build, tmp_path, config, changes, message):
    head = Head()
    head.w = {name: w for name, w in (head.w | changes).items() if w is not None}
    with pytest.raises(RedraftError, match=message):
        build(head.save(tmp_path / "h", config))


@pytest.mark.parametrize(
    ("listed", "memory", "taken", "said"),
    [
        ([1, 3, 4], 1e12, [2, 4, 5], "short trial"),
        ([2, 4, 5], 1e12, [2, 4, 5], "short trial"),
        ([2, 4, 5], 1e3, [3, 5, 6], "the documented reading"),
    ],
)
def test_taps_in_doubt_are_tried(tmp_path, monkeypatch, capsys, listed, memory, taken, said):
    """The fixture's head has learnt one text, with the taps 2, 4 and 5."""
    learnt = json.loads((FIXTURES / "expected.json").read_text())["learnt"]
    text = torch.tensor(learnt["prompt"] + learnt["text"])
    monkeypatch.setattr("redraft.builder.drafting.trial.sample_text", lambda _: text)
    monkeypatch.setattr("redraft.backends.host_memory", lambda: memory)
    config = json.loads((FIXTURES / "eagle3" / "config.json").read_text())
    head = config_alone(tmp_path / "h", config | {"eagle_config": {IDS: listed}})
    (head / "model.safetensors").symlink_to(FIXTURES / "eagle3" / "model.safetensors")
    built = redraft.build(FIXTURES / "model", tmp_path / "e", backend="torch", drafter=head)
    assert list(Manifest.read(built).step["drafter"]["tapped"]) == taken
    shown = capsys.readouterr().err
    assert f"Taps: {taken}" in shown and said in shown


@pytest.mark.parametrize(("name", "has_one"), [("my models/Qwen3-4B", 1), ("Qwen3-4B-Base", 0)])
def test_auto_names_a_published_head_and_fetches_none(model, tmp_path, monkeypatch, name, has_one):
    monkeypatch.setattr("redraft.checkpoints.hub._download", lambda *_: pytest.fail("downloaded"))
    folder = str(tiny.save(model, tmp_path / name))
    built = redraft_command("build", folder, "--out", tmp_path / "e", "--backend", "torch")
    commands = [shlex.split(line) for line in built.err.splitlines() if "_eagle3" in line]
    wanted = ["redraft", "build", folder, "--drafter", "AngelSlim/Qwen3-4B_eagle3"]
    assert built.status == 0 and [command[:5] for command in commands] == [wanted] * has_one

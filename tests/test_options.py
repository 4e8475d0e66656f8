"""What follows from declaring an option once: its check, its keyword, its flag and its help."""

import inspect
import pickle
import shlex
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import typer

import redraft
from redraft import SamplingParams
from redraft.cli import app
from redraft.errors import OptionError
from redraft.format.recipe import Recipe
from redraft.training.options import TrainingOptions
from tests.support.cli import redraft_command

NO_FLAG = ("model", "logits_processors")


@pytest.mark.parametrize(
    ("command", "record"), [("build", Recipe), ("run", SamplingParams), ("train", TrainingOptions)]
)
def test_each_field_is_a_flag_with_its_default_and_help(command, record):
    flags = {flag.opts[0]: flag for flag in typer.main.get_command(app).commands[command].params}
    for field in (field for field in fields(record) if field.name not in NO_FLAG):
        flag = flags[f"--{field.name.replace('_', '-')}"]
        assert (flag.default, flag.help) == (field.default, get_args(field.type)[-1])
        assert bool(flag.secondary_opts) == (field.default is True)  # its --no-... form


def test_help_shows_choices_and_units():
    shown = redraft_command("build", "--help").out
    assert "--kv-cache linear|paged" in shown and "--workspace GB" in shown


def test_the_rebuild_command_carries_every_option(monkeypatch):
    options = {
        **{"revision": "v 1", "drafter": "self", "backend": "torch", "dtype": "bf16"},
        **{"quantize": "int4", "kv_cache": "paged", "keep_onnx": True, "max_batch_size": 3},
        **{"max_seq_len": 9, "beams": 2, "draft_len": 4, "max_nodes": 5, "skip": "1,mlp.0"},
        **{"draft_quantize": "int8", "cache_memory": 0.5, "gpu_targets": "sm_89"},
        **{"opt_level": 0, "workspace": 2.0, "lora": "a", "kv_dtype": "int8", "tp_size": 2},
    }
    assert {*inspect.signature(redraft.build).parameters} == {*options, "model", "out", "quiet"}
    calls = []
    monkeypatch.setattr(redraft, "build", lambda *paths, **given: calls.append((paths, given)))
    monkeypatch.setattr("redraft.cli.build.first_command", lambda folder: "")
    _, *arguments = shlex.split(Recipe("m", **options).command(Path("e")))
    assert redraft_command(*arguments).status == 0
    assert calls == [(("m", "e"), options | {"quiet": False})]


def test_an_unknown_keyword_is_a_type_error(tmp_path):
    with pytest.raises(TypeError, match="unexpected keyword argument 'beam'"):
        redraft.build("model", tmp_path, beam=2)
    with pytest.raises(TypeError, match="unexpected keyword argument 'top_n'"):
        SamplingParams(top_n=2)


def test_numpy_numbers_and_any_collection_become_plain_values():
    params = SamplingParams(
        max_tokens=np.int64(3), top_p=np.float32(0.5), temperature=1, stop="ab",
        stop_token_ids=range(2), banned_token_ids={np.uint8(4)}, logit_bias={np.int32(5): 1},
    )  # fmt: skip
    plain = {"max_tokens": 3, "top_p": 0.5, "temperature": 1.0, "stop": ("ab",)}
    plain |= {"stop_token_ids": (0, 1), "banned_token_ids": (4,), "logit_bias": {5: 1.0}}
    assert repr({name: asdict(params)[name] for name in plain}) == repr(plain)
    assert pickle.loads(pickle.dumps(params)) == replace(params) == params
    with pytest.raises(OptionError, match="top_k"):
        replace(params, top_k=-2)


def test_a_path_need_not_be_utf8():
    assert Recipe("caf\udce9").model == "caf\udce9"


@pytest.mark.parametrize(
    ("record", "given", "message"),
    [
        (Recipe, {"beams": 0}, "beams must be an integer from 1 to 64, not 0."),
        (Recipe, {"beams": "2"}, "beams must be an integer from 1 to 64, not '2'."),
        (Recipe, {"kv_cache": "ring"}, "kv_cache must be one of linear, paged, not 'ring'."),
        (Recipe, {"keep_onnx": 1}, "keep_onnx must be True or False, not 1."),
        (Recipe, {"revision": ""}, "revision must be a name or a path, not ''."),
        (TrainingOptions, {"epochs": True}, "epochs must be an integer of at least 1, not True."),
        (SamplingParams, {"top_p": 0}, "top_p must be a number above 0 and at most 1, not 0."),
        (SamplingParams, {"stop": 5}, "stop must be a list of at most 64 strings, not 5."),
        (
            SamplingParams,
            {"stop_token_ids": [1, -1]},
            "stop_token_ids[1] must be an integer of at least 0, not -1.",
        ),
        (
            SamplingParams,
            {"logit_bias": {"7": 1}},
            "Each key of logit_bias must be an integer of at least 0, not '7'.",
        ),
        (
            SamplingParams,
            {"logit_bias": {7: 101}},
            "logit_bias[7] must be a number from -100 to 100, not 101.",
        ),
    ],
)
def test_a_refusal_names_the_option_what_it_takes_and_what_it_got(record, given, message):
    with pytest.raises(OptionError) as refusal:
        record(**given) if record is SamplingParams else record("model", **given)
    assert str(refusal.value) == message

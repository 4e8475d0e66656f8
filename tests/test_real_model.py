"""The examples, the README's program and greedy parity, on SmolLM2-135M-Instruct."""

import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import redraft
from redraft.checkpoints.drafters.redrafter_files import BUNDLED
from redraft.checkpoints.hub import locate
from redraft.format.manifest import Manifest

MODEL, ROOT = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).parents[1]
QUESTIONS = [
    "Write a Python function that reverses a string.",
    "Name three rivers of Europe. " * 5,
    "¿Cómo se dice «gato» en japonés? 🐈",
]


def run_example(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(ROOT / "examples" / name))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    try:
        locate(MODEL)
    except redraft.RedraftError:
        pytest.skip(f"{MODEL} cannot be downloaded")
    folder = tmp_path_factory.mktemp("real") / "engine"
    # In fp32 on the CPU wherever this runs, since only there is the text exact.
    with mock.patch("redraft.backends.gpu_capability", lambda: None):
        run_example("build.py", MODEL, folder)
    return folder


@pytest.mark.slow
def test_greedy_text_is_transformers_and_the_bundled_drafter_is_used(folder):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    with redraft.Engine(folder) as engine:
        results = engine.generate(chats, redraft.SamplingParams(max_tokens=32, tree_size=8))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for chat, result in zip(chats, results, strict=True):
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        new = model.generate(**inputs, max_new_tokens=32, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        assert result.token_ids == new.tolist()
        assert result.text == tokenizer.decode(new, skip_special_tokens=True)
    manifest = Manifest.read(folder)
    assert manifest.step["drafter"] is not None and manifest.step["int8_drafter"]
    assert manifest.recipe.draft_quantize == "int8"  # so `inspect` shows it
    assert results[0].stats.tokens_per_step > 1.5


@pytest.mark.slow
def test_the_run_example(folder, capsys):
    run_example("run.py", folder)
    out = capsys.readouterr().out
    assert "light" in out and "1.00 tokens per step" in out and "The same text: True" in out


@pytest.mark.slow
def test_the_readmes_program(folder, monkeypatch, capsys):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    monkeypatch.chdir(folder.parent)
    with mock.patch.object(redraft, "build", autospec=True) as build:  # the fixture has built it
        exec(program, {})
    assert build.call_args.args == (MODEL, "engine") and len(capsys.readouterr().out) > 40


def test_the_bundled_drafter_is_small():
    assert 0 < sum(path.stat().st_size for path in BUNDLED.glob("*/*")) <= 8_000_000

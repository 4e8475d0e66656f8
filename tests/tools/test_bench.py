import json

import pytest

from redraft import SamplingParams
from redraft.progress import Reporter
from redraft.tools.bench import Timing, race
from redraft.tools.prompts import Case
from tests.support.cli import redraft_command


def test_contenders_take_turns_and_the_figures_are_totals():
    calls = []

    def contender(name, seconds, steps):
        def run(prompt, params):
            calls.append(name)
            return Timing([prompt[0] * steps] * 11, steps, 0.5, seconds[prompt[0]])

        return run

    contenders = {"a": contender("a", [1.0, 3.0], 10), "b": contender("b", [1.0, 1.0], 4)}
    results = race(contenders, [Case("x", [0]), Case("y", [1])], SamplingParams(), Reporter(True))
    assert "".join(calls) == "ab" + "ab" + "ba"
    b = results.contenders["b"]
    assert (b.tokens_per_second, b.speedup, b.tokens_per_step, b.same_text) == (10, 2, 2.5, 1)
    assert b.speedup_by_category == pytest.approx({"x": 1, "y": 3})
    assert b.speedup_range == pytest.approx((1, 3))


def test_all_contenders_write_the_same_text(engine_folder, tmp_path):
    path = tmp_path / "questions.jsonl"
    path.write_text("\n".join(json.dumps({"category": c, "turns": [c * 5]}) for c in "abcd"))
    flags = (
        "--prompts",
        path,
        "--every",
        2,
        "--max-tokens",
        30,
        "--tree-size",
        8,
        "--transformers",
    )
    results = json.loads(
        redraft_command("bench", engine_folder, *flags, "--against", engine_folder, "--json").out
    )
    figures = results["contenders"]
    assert len(figures) == 5 and {f["same_text"] for f in figures.values()} == {2}
    assert figures["plain decoding"]["tokens_per_step"] == 1 < figures["8 nodes"]["tokens_per_step"]
    assert list(figures["default"]["speedup_by_category"]) == ["a", "c"]
    assert "tokens/step" in redraft_command("bench", engine_folder, "--max-tokens", 4).out

import json
from unittest import mock

import pytest

from redraft import SamplingParams
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.tools.bandwidth import step_bytes
from redraft.tools.bench import timed
from redraft.tools.prompts import PromptCase
from redraft.tools.race import Timing, race
from tests.support import engines
from tests.support.cli import redraft_command


def test_contenders_take_turns_and_the_figures_are_totals():
    calls = []

    def contender(name, seconds, steps):
        def run(prompt, params):
            calls.append(name)
            return Timing([prompt[0] * steps] * 11, steps, 0.5, seconds[prompt[0]])

        return run

    contenders = {"a": contender("a", [1.0, 3.0], 10), "b": contender("b", [1.0, 1.0], 4)}
    results = race(
        contenders, [PromptCase("x", [0]), PromptCase("y", [1])], SamplingParams(), Reporter(True)
    )
    assert "".join(calls) == "ab" + "ab" + "ba"
    b = results.contenders["b"]
    assert (b.tokens_per_second, b.speedup, b.tokens_per_step, b.same_text) == (10, 2, 2.5, 1)
    assert b.speedup_by_category == pytest.approx({"x": 1, "y": 3})
    assert b.speedup_range == pytest.approx((1, 3))
    cases = [PromptCase("x", [0]), PromptCase("y", [1]), PromptCase("x", [1])]
    b = race(contenders, cases, SamplingParams(), Reporter(True)).contenders["b"]
    assert b.speedup_range_by_category == {"x": pytest.approx((1, 3)), "y": pytest.approx((3, 3))}


def test_no_contender_finds_the_prompt_cached(model, tmp_path):
    engine = engines.engine_for(model, tmp_path, "torch", kv_cache="paged")
    core, prompt = engines.core_of(engine), [*range(40)]
    streams, add = [], core.add

    def note_stream(request):
        streams.append(add(request))
        return streams[-1]

    with mock.patch.object(core, "add", note_stream):
        for tree_size in (1, None):
            timed(core, tree_size)(prompt, SamplingParams(max_tokens=2))
    assert {stream.cached_tokens for stream in streams} == {0}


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


def test_the_plot_the_bandwidth_and_assisted_generation(checkpoint, tmp_path):
    folder = engines.build(checkpoint, tmp_path / "e", "torch", drafter=checkpoint)
    plot = tmp_path / "p.svg"
    flags = ("--max-tokens", 20, "--every", 4, "--transformers", "--plot", plot, "--json")
    figures = json.loads(redraft_command("bench", folder, *flags).out)["contenders"]
    assert [*figures][2:] == [
        "2 nodes",
        "4 nodes",
        "8 nodes",
        "transformers",
        "transformers, assisted",
    ]
    assert {f["same_text"] for f in figures.values()} == {1}
    assert figures["transformers, assisted"]["tokens_per_step"] > 1
    assert 0 < figures["default"]["host_share"] < 1 and figures["default"]["bandwidth_share"] > 0
    assert figures["transformers"]["bandwidth_share"] is None
    assert "transformers, assisted" in plot.read_text()


@pytest.mark.parametrize("name", ["plot.txt", "missing/plot.svg"])
def test_a_plot_that_cannot_be_written_is_refused_before_the_timing(tmp_path, name):
    assert "plot." in redraft_command("bench", "no-engine", "--plot", tmp_path / name).err


def test_a_step_reads_the_weights_and_the_live_cache(model, checkpoint, tmp_path):
    manifest = Manifest.read(engines.build(checkpoint, tmp_path / "engine", "torch"))
    weights = model.num_parameters(exclude_embeddings=True)
    assert step_bytes(manifest, context=10) == 4 * (weights + 10 * 2 * 2 * 2 * 16)

import json
import math
import os
import shlex
import sys
from pathlib import Path

import pytest
import torch

from redraft.format.manifest import Manifest
from redraft.plugins.stages import STAGES
from redraft.tools.profiling import profilers
from tests.support import engines, tiny
from tests.support.cli import redraft_command

# Those that TensorRT's samples/common/sampleOptions.cpp parses, with whether each takes a value.
FLAGS = {
    **dict.fromkeys(("--loadEngine", "--useProfile", "--shapes", "--loadInputs"), True),
    **dict.fromkeys(("--exportProfile", "--exportTimes", "--exportLayerInfo"), True),
    **{"--allocationStrategy": True, "--profilingVerbosity": True, "--dumpProfile": False},
}
# The shapes that sampleReporting.cpp and the engine inspector write.
REPORTS = {
    "--exportProfile": [
        {"count": 50},
        *(
            {"name": name, "timeMs": 50 * ms, "averageMs": ms, "medianMs": ms, "percentage": 25}
            for name, ms in (
                ("__myl_Fc_0", 2),
                ("head/node_3", 1),
                ("__myl_1", 0.5),
                ("copy", 0.25),
            )
        ),
    ],
    "--exportTimes": [{"h2dMs": 9, "computeMs": ms, "latencyMs": 20} for ms in (3, 8, 4)],
    "--exportLayerInfo": {
        "Layers": [
            {"Name": "__myl_Fc_0", "Metadata": "[ONNX Layer: mlp/decoder.layers.0.node_linear]"},
            {
                "Name": "__myl_1",
                "Metadata": "[ONNX Layer: tree/a]\x1f[ONNX Layer: sampling/b]" * 2
                + "[ONNX Layer: sampling/c]",
            },
        ]
    },
}


@pytest.fixture(scope="module", params=["linear", "paged"])
def plan(request, checkpoint, drafter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan") / "my engine"
    return engines.build(
        checkpoint, folder, engines.DOUBLE, drafter, kv_cache=request.param, chunk=16
    )


def fake_trtexec(folder, monkeypatch, script):
    program = folder / "trtexec"
    program.write_text(f"#!{sys.executable}\nimport json, sys\n{script}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


def test_each_back_end_gives_a_stage_table(model, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(profilers, "_RUNS", 2)
    engines.engine_for(model, tmp_path, backend, chunk=16).close()
    with engines.running_on(backend):
        steps = json.loads(redraft_command("profile", tmp_path / "engine", "--json").out)
        shown = redraft_command("profile", tmp_path / "engine", "--tree-size", 4, "--context", 9)
    assert {name: step["nodes"] for name, step in steps.items()} == {"prompt": 16, "decode": 8}
    for step in steps.values():
        stages = step["stage_ms"]
        assert step["step_ms"] > 0 and stages["other"] < sum(stages.values()) / 10
        assert all(stages[stage] > 0 for stage in STAGES) or backend == "tensorrt"
    assert "The decode step, 4 nodes at a context of 9" in shown.out and "drafting" in shown.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_plan_that_cannot_run_gets_its_inputs_and_commands(plan):
    status, out, err = redraft_command("profile", plan, "--context", 40)
    assert status == 0 and "Nothing was timed" in err
    signature = Manifest.read(plan).signature
    for index, (line, bounds) in enumerate(
        zip(out.splitlines(), [*signature.profiles.values()][:2], strict=True)
    ):
        program, *words = shlex.split(line)
        flags = dict(word.partition("=")[::2] for word in words)
        assert program == "trtexec" and all(FLAGS[f] == bool(value) for f, value in flags.items())
        assert (flags["--loadEngine"], flags["--useProfile"]) == (f"{plan}/model.plan", str(index))
        shapes, files = (
            dict(item.split(":") for item in flags[flag].split(","))
            for flag in ("--shapes", "--loadInputs")
        )
        values = {}
        for spec in signature.inputs:
            shape = [*map(int, shapes[spec.name].split("x"))] if spec.name in shapes else spec.axes
            low, _, high = spec.bounds(bounds)
            assert all(a <= n <= b for a, n, b in zip(low, shape, high, strict=True))
            if 0 in shape:  # trtexec would want one byte of it, and turn down an empty file
                assert spec.name not in files
                continue
            raw, dtype = Path(files[spec.name]).read_bytes(), getattr(torch, spec.dtype)
            assert len(raw) == math.prod(shape) * dtype.itemsize
            values[spec.name] = torch.frombuffer(bytearray(raw), dtype=dtype).view(*shape)[0]
        tokens = int(shapes["token_rows"])
        assert tokens > 1 and values["query_lengths"] == tokens
        assert 0 < values["cache_lengths"] <= int(shapes["context_slots"]) - tokens
        assert 0.5 < values["past_value_1"].std() < 2
        if index == 0:
            assert values["tree_sizes"] == 0 and 0 < values["input_ids"] < tiny.VOCAB_SIZE
        else:
            assert_is_a_real_tree(values, tokens)


def test_one_node_is_profiled_in_the_plain_profile(plan):
    out = redraft_command("profile", plan, "--tree-size", 1, "--json").out
    assert "--useProfile=2" in json.loads(out)["decode"]["command"]


def assert_is_a_real_tree(values, nodes):
    depths, mask = values["position_offsets"][:nodes], values["tree_mask"][:nodes, :nodes]
    assert nodes > 1 and torch.equal(mask, mask.tril()) and torch.equal(mask.sum(1), depths + 1)
    assert mask[:, 0].all() and torch.equal(mask, mask.float() @ mask.float() > 0)
    assert values["tree_sizes"] == nodes and 0 < values["flat_tokens"].max() < tiny.VOCAB_SIZE


def test_the_program_is_run_and_its_reports_are_read(plan, tmp_path, monkeypatch):
    write = "for flag, _, path in (word.partition('=') for word in sys.argv):\n"
    write += f"    flag in {REPORTS} and json.dump({REPORTS}[flag], open(path, 'w'))"
    fake_trtexec(tmp_path, monkeypatch, write)
    decode = json.loads(redraft_command("profile", plan, "--json").out)["decode"]
    assert decode["step_ms"] == 4 and "--useProfile=1" in decode["command"]
    spent = {stage: ms for stage, ms in decode["stage_ms"].items() if ms}
    assert spent == {"mlp": 2, "head": 1, "sampling": 0.5, "other": 0.25}


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("print('[I] a\\n[E] No device'); sys.exit(3)", "status 3. [E] No device"),
        ("", "Cannot read"),
    ],
)
def test_a_program_that_fails_is_reported(plan, tmp_path, monkeypatch, script, message):
    fake_trtexec(tmp_path, monkeypatch, script)
    outcome = redraft_command("profile", plan)
    assert outcome.status == 2 and message in outcome.err


def test_what_cannot_be_profiled_is_refused(plan, tmp_path):
    for flags, message in (
        (("--out", tmp_path / "a,b"), "a comma, a colon"),
        (("--out", plan / "inputs"), "inside the engine"),
        (("--out", plan.with_name("file") / "x"), "Cannot write"),
        (("--context", 64), "from 1 to 63"),
        (("--tree-size", 9), "from 1 to 8"),
    ):
        plan.with_name("file").touch()
        assert message in redraft_command("profile", plan, *flags).err

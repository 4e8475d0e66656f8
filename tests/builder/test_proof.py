"""A plan is compared with the torch step before it is installed, here on the double."""

import pickle
import re
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest

from redraft.builder import resolve
from redraft.errors import PlanError
from redraft.format.manifest import Manifest
from redraft.runtime.proof import isolation
from redraft.runtime.proof.trial import run_trials
from tests.support import engines, families, tensorrt_double, tiny
from tests.support.cli import redraft_command

LIMITS = ("--max-seq-len", 64, "--max-batch-size", 4, "--dtype", "fp32")
TREE = (
    "--beams",
    engines.BEAMS,
    "--draft-len",
    engines.DRAFT_LEN,
    "--max-nodes",
    engines.MAX_NODES,
)


@pytest.fixture
def trial_in_this_process(monkeypatch):
    """A plan's trial has a process of its own, which takes seconds to start. This spares them."""
    run_process = subprocess.run

    def run(command, **options):
        if isolation.CHILD not in command:
            return run_process(command, **options)
        arguments = command[command.index(isolation.CHILD) + 1 :]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "argv", ["-c", *map(str, arguments)])
            exec(isolation.CHILD, {})
        return subprocess.CompletedProcess(command, 0, stdout="", stderr="")

    monkeypatch.setattr(subprocess, "run", run)


@pytest.fixture
def build(checkpoint, drafter, tmp_path):
    """Runs `redraft build` on a stand-in GPU. `spoil` is given each plan's graph."""

    def run(*flags, spoil=None, model=checkpoint):
        def compile_plan(folder, *others):
            compiled = tensorrt_double.compile_plan(folder, *others)
            graph, profiles = pickle.loads((folder / "model.plan").read_bytes())
            graph = onnx.load_from_string(graph)
            spoiled = spoil and spoil(graph.graph)
            (folder / "model.plan").write_bytes(
                spoiled or pickle.dumps((graph.SerializeToString(), profiles))
            )
            return compiled

        with (
            engines.building_on(engines.DOUBLE, "tensorrt_rtx"),
            pytest.MonkeyPatch.context() as patch,
        ):
            patch.setattr("redraft.builder.graph_files.compile_plan", compile_plan)
            # With this chunk and TREE, the graph shares the trace of the `engine` fixture.
            patch.setattr(resolve, "_FOR_GPU", replace(resolve._FOR_GPU, prompt_chunk=16))
            drafting = ("--drafter", drafter, *TREE) if model is checkpoint else ()
            return redraft_command(
                "build", model, "--out", tmp_path / "e", *drafting, *LIMITS, *flags
            )

    return run


def nodes(graph, op_type, stage):
    found = [n for n in graph.node if n.op_type == op_type and n.name.startswith(stage)]
    assert found
    return found


def wrong_activation(graph):
    nodes(graph, "Sigmoid", "mlp")[-1].op_type = "Tanh"


def nodes_see_their_siblings(graph):
    """Each node attends to all that come before it, which is right for a prompt alone."""
    for node in graph.node:
        node.input[:] = ["causal" if name == "tree_mask" else name for name in node.input]
    true = onnx.helper.make_tensor("true", onnx.TensorProto.BOOL, [1], [True])
    graph.node.insert(0, onnx.helper.make_node("Trilu", ["all"], ["causal"], upper=0))
    graph.node.insert(0, onnx.helper.make_node("ConstantOfShape", ["size"], ["all"], value=true))
    graph.node.insert(0, onnx.helper.make_node("Shape", ["tree_mask"], ["size"]))


def draws_the_least_likely(graph):
    nodes(graph, "ReduceMax", "sampling")[-1].op_type = "ReduceMin"


def will_not_load(graph):
    return b"not a plan"


def will_not_compile(graph):
    raise PlanError("TensorRT could not compile the step: no tactic.")


FAULTS = {
    wrong_activation: "in a prompt, the plan's logits differ from the torch step's",
    nodes_see_their_siblings: "in a tree",
    draws_the_least_likely: "the plan's token does not fit its logits",
    will_not_load: "does not run here.*not compatible",
    will_not_compile: "no tactic",
}


@pytest.mark.usefixtures("trial_in_this_process")
def test_a_right_plan_is_marked_as_proved(build, tmp_path):
    assert build().status == 0
    assert "a stand-in GPU" in Manifest.read(tmp_path / "e").proved_on
    assert "a stand-in GPU" in redraft_command("inspect", tmp_path / "e").out


@pytest.mark.parametrize("spoil", FAULTS, ids=lambda spoil: spoil.__name__)
@pytest.mark.usefixtures("trial_in_this_process")
def test_a_plan_that_fails_is_never_installed(build, spoil, tmp_path):
    outcome = build("--backend", "tensorrt", spoil=spoil)
    assert outcome.status == 2 and re.search(FAULTS[spoil], outcome.err)
    assert not [*tmp_path.iterdir()]


@pytest.mark.parametrize("spoil", [wrong_activation, will_not_load, will_not_compile])
@pytest.mark.usefixtures("trial_in_this_process")
def test_auto_falls_back_to_torch_and_says_why(build, spoil, tmp_path):
    outcome = build(spoil=spoil)
    assert outcome.status == 0 and re.search(FAULTS[spoil], outcome.err)
    assert Manifest.read(tmp_path / "e").recipe.backend == "torch"
    assert not [*tmp_path.glob("e/model.*")]


@pytest.mark.parametrize("batch", [engines.BATCH, pytest.param(32, marks=pytest.mark.slow)])
def test_every_profile_is_tried(model, batch, tmp_path, monkeypatch):
    engine = engines.engine_for(model, tmp_path, engines.DOUBLE, max_batch_size=batch, chunk=16)
    core, executor, used = engines.core_of(engine), engines.executor_of(engine), set()
    launch = executor.launch
    monkeypatch.setattr(executor, "launch", lambda name, x: used.add(name) or launch(name, x))
    run_trials(core.manifest, core._worker)
    assert used == {"prompt", "generation", "plain", "batch"}


@pytest.mark.slow
def test_a_feature_that_ends_the_process_is_turned_off_and_the_plan_is_kept(
    build, tmp_path, monkeypatch
):
    crash = "import os; tensorrt_double.IExecutionContext._problems = "
    crash += "lambda context, _: os.abort() if context._empty_inputs() else iter(())"
    monkeypatch.setattr(isolation, "CHILD", f"{crash}; {isolation.CHILD}")
    assert build().status == 0 and Manifest.read(tmp_path / "e").proved_on
    with pytest.warns(UserWarning, match="every optional stage runs"):
        engines.open_engine(tmp_path / "e", engines.DOUBLE).close()


@pytest.mark.usefixtures("trial_in_this_process")
def test_a_fault_of_torchs_leaves_the_plan_unproved(build, tmp_path, monkeypatch):
    monkeypatch.setattr(engines.TorchExecutor, "run", lambda *_: 1 / 0)
    assert "unproved. The torch step failed (ZeroDivisionError" in build().err
    assert (tmp_path / "e" / "model.plan").exists()


def test_attention_that_will_not_fuse_in_place_copies_the_context(
    checkpoint, drafter, tmp_path, monkeypatch
):
    compile_plan = tensorrt_double.compile_plan
    monkeypatch.setattr(
        tensorrt_double,
        "compile_plan",
        lambda *job: compile_plan(*job)._replace(fusion_failed=True),
    )
    manifest = Manifest.read(
        engines.build(checkpoint, tmp_path / "e", engines.DOUBLE, drafter, chunk=16)
    )
    assert "queries_0" not in manifest.signature.tensors


def test_a_plan_for_another_gpu_is_installed_as_unproved(build, tmp_path):
    outcome = build("--gpu-targets", "sm_120", spoil=will_not_load)
    assert outcome.status == 0 and "unproved. This machine has no sm_120 GPU" in outcome.err
    assert Manifest.read(tmp_path / "e").proved_on is None
    assert "unproved" in redraft_command("inspect", tmp_path / "e").out


@pytest.mark.parametrize(
    ("family", "flags", "reason"),
    [
        ("mixtral", (), "copy the experts' weights"),
        ("gpt2", ("--tp-size", 2), "split with --tp-size"),
        ("gpt2", ("--kv-cache", "paged", "--kv-dtype", "int8"), "copy the int8 cache"),
    ],
)
def test_auto_takes_torch_where_a_plan_would_be_worse(build, family, flags, reason, tmp_path):
    model = tiny.save(families.random_model(family), tmp_path / "model")
    outcome = build(*flags, model=model, spoil=will_not_compile)
    assert re.search(f"Back end: torch in fp32, since .*{reason}", outcome.err)


@pytest.mark.usefixtures("trial_in_this_process")
@pytest.mark.slow
def test_a_paged_plan_and_its_draft_model_are_proved(model, tmp_path):
    options = {"kv_cache": "paged", "chunk": 16, "prove": True}
    engines.engine_for(model, tmp_path, engines.DOUBLE, "model", **options).close()
    assert Manifest.read(tmp_path / "engine").proved_on


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "drafter", "options"),
    [
        ("llama", "model", {"kv_cache": "paged", "dtype": "bf16", "chunk": 16}),
        ("llama", "self", {"gpu": (8, 6), "dtype": "fp16", "max_batch_size": 1}),
        ("qwen3_5_text", "ngram", {"kv_cache": "paged", "kv_dtype": "int8"}),
        ("llama", "none", {"tp_size": 2, "max_seq_len": 8}),
    ],
)
def test_other_kinds_of_plan_are_proved(family, drafter, options, tmp_path):
    model = tiny.random_model() if family == "llama" else families.random_model(family)
    engines.engine_for(model, tmp_path, engines.DOUBLE, drafter, prove=True, **options).close()
    assert Manifest.read(tmp_path / "engine").proved_on

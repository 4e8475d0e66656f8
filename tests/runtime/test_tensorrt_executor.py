"""The TensorRT executor's use of the API, and the strictness of the double that it runs on."""

import inspect
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch

import redraft
from redraft import RedraftError, SamplingParams
from tests.support import engines
from tests.support import tensorrt_double as double

CLASSES = (
    "ILogger",
    "Runtime",
    "ICudaEngine",
    "IExecutionContext",
    "ExecutionContextAllocationStrategy",
)


@pytest.fixture(scope="module")
def folder(checkpoint, drafter, tmp_path_factory):
    return engines.build(
        checkpoint, tmp_path_factory.mktemp("plan") / "engine", engines.DOUBLE, drafter
    )


@pytest.mark.parametrize("library", ["tensorrt_rtx", "tensorrt_lean", "tensorrt"])
def test_every_name_that_the_double_offers_is_in_the_real_bindings(library):
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    defined = [
        name
        for name, c in inspect.getmembers(double, inspect.isclass)
        if c.__module__ == double.__name__
    ]
    assert {*defined} == {*CLASSES, "StandInGpu"}
    names = [f"{c}.{name}" for c in CLASSES for name in vars(getattr(double, c)) if name[0] != "_"]
    assert "IExecutionContext.execute_async_v3" in names
    # In a child, since two TensorRT libraries cannot share a process. The logger is the real thing.
    script = (
        f"import operator, {library} as trt; operator.attrgetter('__version__', *{names})(trt); "
        "from redraft.runtime.executors.tensorrt import _error_log; log = _error_log(trt); "
        "log.log(trt.ILogger.ERROR, 'a  b'); log.log(trt.ILogger.WARNING, 'c'); print(log.errors)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "['a b']"


def test_one_launch_and_one_synchronisation_a_step(folder, monkeypatch):
    engine, launches = engines.open_engine(folder, engines.DOUBLE), []
    executor = engines.executor_of(engine)
    launch = executor.launch
    monkeypatch.setattr(executor, "launch", lambda *call: (launches.append(call[0]), launch(*call)))
    params = SamplingParams(max_tokens=20, temperature=1.0, seed=0, logprobs=2, ignore_eos=True)
    (done,) = engine.generate([[1] * 20], params)
    assert launches == ["prompt"] * 2 + ["generation"] * done.stats.steps
    assert executor.device.synchronisations == len(launches)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda t: t.pop("logits"), "address of logits is not set"),
        (
            lambda t: t.update(slots=t["slots"].as_strided([2], [1])),
            "slots has shape .* outside the profile",
        ),
        (
            lambda t: t.update(present_key_0=t["past_key_1"]),
            "present_key_0 is not bound to its input",
        ),
        (lambda t: t.update(next_flat_tokens=t["flat_tokens"]), "would overwrite an input"),
        (lambda t: t.update(slots=t["node_range"][1:2]), "misaligned"),
    ],
)
def test_the_double_refuses_a_wrong_binding(folder, monkeypatch, spoil, message):
    engine = engines.open_engine(folder, engines.DOUBLE)
    executor = engines.executor_of(engine)

    def launch(profile, tensors, launch=executor.launch):
        spoil(tensors)
        launch(profile, tensors)

    monkeypatch.setattr(executor, "launch", launch)
    with pytest.raises(RedraftError, match=message):
        engine.generate([[1, 2]])


def test_a_plan_that_will_not_load_gives_the_cause_and_the_command(
    checkpoint, drafter, tmp_path, monkeypatch
):
    def foreign_plan(folder, *_):
        (folder / "model.plan").write_bytes(b"\xff from another TensorRT")
        return double.Compiled("9.9", ["sm_75"])

    monkeypatch.setattr(double, "compile_plan", foreign_plan)
    folder = engines.build(checkpoint, tmp_path / "engine", engines.DOUBLE, drafter)
    with pytest.raises(RedraftError, match="made by 9.9 for sm_75.*not compatible") as caught:
        engines.open_engine(folder, engines.DOUBLE)
    assert "driver" not in str(caught.value)
    assert (
        str(caught.value).splitlines()[-1].startswith(f"redraft build {checkpoint} --out {folder}")
    )


def test_a_missing_library_is_named(folder, monkeypatch):
    monkeypatch.setattr("redraft.backends.gpu_capability", lambda: (8, 0))
    for library in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(RedraftError, match="which is not installed.*pip install"):
        redraft.Engine(folder)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("library", "message"), [("tensorrt_lean", "cannot start.*driver"), ("tensorrt_rtx", "cannot")]
)
def test_a_real_library_with_no_driver_gives_an_error_and_no_crash(folder, library, message):
    if find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    script = (
        f"import sys, redraft, {library}; from redraft.runtime.executors import tensorrt as t; "
        "from redraft.runtime.device import Cpu; from redraft.cli import main; "
        f"t.Gpu, t._import_tensorrt = Cpu, lambda *_: {library}; main()"
    )
    command = [sys.executable, "-c", script, "run", folder, "--prompt", "a"]
    child = subprocess.run(command, capture_output=True, text=True)
    assert child.returncode == 2 and re.search(message, child.stderr)

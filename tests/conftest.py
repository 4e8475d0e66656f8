import gc
import logging
import signal
from collections import Counter

import pytest
import torch

from tests.support import triton_interpreter

if not torch.cuda.is_available():  # before anything imports Triton
    triton_interpreter.turn_on()

import transformers
from hypothesis import settings

from tests.support import engines, tiny
from tests.support.traces import SharedTraces

settings.register_profile("quick", max_examples=150, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
# pytest would give this logger a handler of its own, and torch would then describe every traced op.
logging.getLogger("torch.__trace").propagate = True
gc.set_threshold(50_000, 20, 20)  # the libraries' millions of objects make a full collection slow
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it


def pytest_collection_modifyitems(items):
    """One worker starts by compiling a plan, so that it need not wait for the other's traces."""
    items.sort(key=lambda item: item.path.name != "test_plan.py")


def pytest_terminal_summary(terminalreporter):
    """One line for each reason to skip, where pytest would print one for each test."""
    skipped = terminalreporter.stats.get("skipped", [])
    reasons = Counter(report.longrepr[2].removeprefix("Skipped: ") for report in skipped)
    for reason, count in reasons.most_common():
        terminalreporter.line(f"Skipped {count}: {reason}", yellow=True)


@pytest.fixture(scope="session", autouse=True)
def quick_builds(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    traces = SharedTraces(own if worker_id == "master" else own.parent)
    with pytest.MonkeyPatch.context() as patch:
        traces.install(patch.setattr)
        yield


@pytest.fixture(autouse=True)
def no_step_fails(request, caplog):
    """The core makes good a failed step, so without this a fault could pass unseen."""
    yield
    failures = [r.exc_info[1] for r in caplog.get_records("call") if "A step failed" in r.message]
    if failures and not request.node.get_closest_marker("steps_fail"):
        raise failures[0]


@pytest.fixture(scope="session")
def model():
    return tiny.random_model()


@pytest.fixture(scope="session")
def checkpoint(model, tmp_path_factory):
    return tiny.save(model, tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="session")
def drafter(model, tmp_path_factory):
    return tiny.save_bigram_drafter(model, tmp_path_factory.mktemp("drafter"))


@pytest.fixture(scope="session")
def engine_folder(checkpoint, drafter, tmp_path_factory):
    return engines.build(checkpoint, tmp_path_factory.mktemp("built") / "engine", drafter=drafter)


@pytest.fixture(scope="session", params=engines.BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def engine(model, backend, tmp_path_factory):
    """The random model with a fair drafter and short prefill chunks, on each back end."""
    return engines.engine_for(model, tmp_path_factory.mktemp("engine"), backend, chunk=16)


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """After "a" it writes "bcd...", with a drafter that is always right."""
    return engines.engine_for(
        tiny.reciting_model(), tmp_path_factory.mktemp("reciter"), sharpness=50
    )

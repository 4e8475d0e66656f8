"""Running a plan's trial in a process of its own.

A fault on a GPU can end the process, or leave CUDA unusable in it. The build must outlive that.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch

from redraft.errors import PlanError, RedraftError, UnprovedError
from redraft.format.manifest import SELF_CHECK
from redraft.runtime.distributed.leader import lead
from redraft.runtime.proof.trial import Observation, WrongVerdict, run_trials
from redraft.runtime.worker.executors import opening
from redraft.runtime.worker.loading import open_worker

# The program that the child process runs.
CHILD = "from redraft.runtime.proof.isolation import main; main()"
REMEDY = "Try another --dtype or --opt-level, or use --backend torch."
_ATTEMPTS = 3  # the self-check has two features, and may have to turn off one after the other
_OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)
# Where the remedy begins in an error from loading a plan.
_LOADING_REMEDY = re.compile(" (?:Rebuild the engine|Load it again)")


class TrialResult(NamedTuple):
    machine: str  # the GPU and the library
    observations: list[Observation]


def try_the_plan(folder: Path) -> TrialResult:
    """Run the trial in a child process, and raise PlanError if the plan does not get through it.

    If the plan's self-check has turned a feature off meanwhile, a failed trial is run again.
    """
    for _ in range(_ATTEMPTS):
        earlier_findings = _self_check_findings(folder)
        outcome = _run_in_child(folder)
        if isinstance(outcome, TrialResult):
            return outcome
        failure = outcome
        if isinstance(failure, UnprovedError) or _self_check_findings(folder) == earlier_findings:
            break
    raise failure


def _self_check_findings(folder: Path) -> list[bytes]:
    """Return the contents of the self-check's file for each rank and draft model."""
    return [path.read_bytes() for path in sorted(folder.rglob(SELF_CHECK))]


def _run_in_child(folder: Path) -> TrialResult | PlanError:
    gpu = torch.cuda.current_device() if torch.cuda.is_available() else 0
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report")
        child = subprocess.run(
            [sys.executable, "-P", "-c", CHILD, folder, report, str(gpu)],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            capture_output=True,
            text=True,
            errors="replace",
        )
        if report.exists():
            return pickle.loads(report.read_bytes())
    # The child crashed before it could write its report.
    lines = child.stderr.strip().splitlines()
    last_line = lines[-1] if lines else ""
    return PlanError(f"The plan's trial ended with status {child.returncode}. {last_line}", REMEDY)


def _run_in_this_process(folder: Path) -> TrialResult | PlanError:
    """Load the plan and run the trial. An error is returned, for the parent process to raise."""
    try:
        with opening(folder) as manifest:
            if 0 < torch.cuda.device_count() < manifest.ranks:
                return UnprovedError(f"This machine has fewer than {manifest.ranks} GPUs.")
            worker = lead(manifest, folder) if manifest.ranks > 1 else open_worker(manifest, folder)
            with closing(worker):
                machine = str(worker.runners[0].executor.machine)
                return TrialResult(machine, run_trials(manifest, worker))
    except PlanError as cause:
        return cause
    except WrongVerdict as cause:
        return PlanError(f"The plan is wrong: {cause}.", REMEDY)
    except (RedraftError, RuntimeError, MemoryError) as cause:
        if isinstance(cause, _OUT_OF_MEMORY) or isinstance(cause.__cause__, _OUT_OF_MEMORY):
            return UnprovedError("This GPU has too little free memory to load it.")
        # The error's own remedy and paths are for a folder that is installed, which this is not.
        problem = _LOADING_REMEDY.split(str(cause))[0].replace(f"{folder}/", "")
        return PlanError(f"The plan does not run here. {problem}", REMEDY)


def main() -> None:
    """The entry point of the child process, which pickles its outcome to the report's file."""
    folder, report, gpu = sys.argv[1:]
    if torch.cuda.is_available():
        torch.cuda.set_device(int(gpu))
    outcome = _run_in_this_process(Path(folder))
    Path(report).write_bytes(pickle.dumps(outcome))

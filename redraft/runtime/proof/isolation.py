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

CHILD = "from redraft.runtime.proof.isolation import main; main()"
REMEDY = "Try another --dtype or --opt-level, or use --backend torch."
_ATTEMPTS = 3  # the self-check has two features, and may have to turn off one after the other


class Tried(NamedTuple):
    machine: str
    observations: list[Observation]


def try_the_plan(folder: Path) -> Tried:
    for _ in range(_ATTEMPTS):
        findings = _self_check_findings(folder)
        outcome = _in_a_child(folder)
        if isinstance(outcome, Tried):
            return outcome
        failure = outcome
        if isinstance(failure, UnprovedError) or findings == _self_check_findings(folder):
            break
    raise failure


def _self_check_findings(folder: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(folder.rglob(SELF_CHECK))]


def _in_a_child(folder: Path) -> Tried | PlanError:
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
    last_words = "".join(child.stderr.strip().splitlines()[-1:])
    return PlanError(f"The plan's trial ended with status {child.returncode}. {last_words}", REMEDY)


def _outcome(folder: Path) -> Tried | PlanError:
    try:
        with opening(folder) as manifest:
            if 0 < torch.cuda.device_count() < manifest.ranks:
                return UnprovedError(f"This machine has fewer than {manifest.ranks} GPUs.")
            start = lead if manifest.ranks > 1 else open_worker
            with closing(start(manifest, folder)) as worker:
                machine = str(worker.runners[0].executor.machine)
                return Tried(machine, run_trials(manifest, worker))
    except PlanError as cause:
        return cause
    except WrongVerdict as cause:
        return PlanError(f"The plan is wrong: {cause}.", REMEDY)
    except (RedraftError, RuntimeError, MemoryError) as cause:
        if any(
            isinstance(e, MemoryError | torch.OutOfMemoryError) for e in (cause, cause.__cause__)
        ):
            return UnprovedError("This GPU has too little free memory to load it.")
        # Without its own remedy, which is for a folder that is installed.
        said = re.split(" (?:Rebuild the engine|Load it again)", str(cause))[0]
        return PlanError(f"The plan does not run here. {said.replace(f'{folder}/', '')}", REMEDY)


def main() -> None:
    folder, report, gpu = sys.argv[1:]
    if torch.cuda.is_available():
        torch.cuda.set_device(int(gpu))
    Path(report).write_bytes(pickle.dumps(_outcome(Path(folder))))

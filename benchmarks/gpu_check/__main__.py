"""`make gpu-check`: all that needs a GPU, as one JSON report.

With no GPU the same parts run at a tiny size, on the CPU and on the double of TensorRT.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PLANS = ("default", "current", "short", "paged")
OTHER_SUBJECTS = ("experts", "eagle3", "dflash")
# Each part's seconds and its call, the cheapest first. A part has the machine to itself.
PARTS = {
    "machine": (60, ["machine"]),
    **{f"plan-{variant}": (150, ["plans", variant]) for variant in PLANS},
    "questions": (60, ["questions"]),
    "pool-broadcast": (90, ["pool_broadcast"]),
    "tests": (200, ["tests"]),
    "speed-torch": (200, ["speed", "torch"]),
    "loads-torch": (300, ["loads", "torch"]),
    **{f"{kind}-torch": (200, ["speed", "torch", kind]) for kind in OTHER_SUBJECTS},
    "ranks-torch": (300, ["ranks", "torch"]),
    "ranks-plan": (300, ["ranks", "tensorrt"]),
    "speed-plan": (540, ["speed", "tensorrt"]),
    "loads-plan": (590, ["loads", "tensorrt"]),
    **{f"{kind}-plan": (540, ["speed", "tensorrt", kind]) for kind in OTHER_SUBJECTS},
}
NAMES = [*PARTS]
NEEDS = {"questions": ("plan-current", "plan-short")}
CPU_PATIENCE = 4  # the double is slow, and a small machine may be busy
CALL = "import sys; from benchmarks.gpu_check import part; part.main(*sys.argv[1:])"


def run_part(name, arguments, scratch, seconds):
    result, log, started = scratch / f"{name}.json", scratch / f"{name}.log", time.monotonic()
    command = [sys.executable, "-c", CALL, result, scratch, *arguments]
    with log.open("wb") as file:
        child = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        ending = f"It stopped with status {child.wait(seconds)}."
    except subprocess.TimeoutExpired:
        ending = f"It was stopped after {seconds} s."
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    # A part writes what it has found as it goes, so one that crashes still tells something.
    report = json.loads(result.read_text()) if result.exists() else {}
    report.setdefault("status", "failed")
    if report["status"] == "failed":
        report |= {"ending": ending, "log": log.read_text(errors="replace")[-4000:]}
    print(f"{name}: {report['status']}. {report.get('reason', '')}".strip(), flush=True)
    return report | {"seconds": round(time.monotonic() - started)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(NAMES)}; all by default")
    arguments, parts = parser.parse_args(), {}
    if unknown := [name for name in arguments.parts if name not in NAMES]:
        parser.error(f"There is no part {unknown[0]!r}. Choose from {', '.join(NAMES)}.")
    path, chosen = arguments.report, {"machine", *(arguments.parts or NAMES)}
    chosen |= {needed for name in chosen for needed in NEEDS.get(name, ())}
    try:
        path.touch()
    except OSError as cause:
        parser.error(f"Cannot write {path}: {cause.strerror}. Name another report.")
    probe = [sys.executable, "-c", "import torch; assert torch.cuda.is_available()"]
    has_gpu = subprocess.run(probe, capture_output=True).returncode == 0
    with tempfile.TemporaryDirectory() as scratch:
        for name in (name for name in NAMES if name in chosen):
            print(f"Running {name} ...", flush=True)
            seconds, call = PARTS[name]
            seconds *= 1 if has_gpu else CPU_PATIENCE
            parts[name] = run_part(name, call, Path(scratch), seconds)
            path.write_text(json.dumps({"ran_on_a_gpu": has_gpu, "parts": parts}, indent=2) + "\n")
    failed = {name: report for name, report in parts.items() if report["status"] == "failed"}
    for name, report in failed.items():
        print(f"\n{name}: {report['ending']}\n{report['log'][-1500:]}")
    print(
        f"Wrote {path}." + ("" if has_gpu else " There is no GPU here, so it says nothing of one.")
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

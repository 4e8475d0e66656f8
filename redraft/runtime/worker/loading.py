"""From an engine folder to a worker that is ready for batches."""

from functools import partial
from pathlib import Path

from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.executors import open_device, open_executor
from redraft.runtime.worker.memory import memory_advice
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.sampling.settings import SamplingSettings
from redraft.runtime.worker.self_check import self_check
from redraft.runtime.worker.worker import Worker


def open_worker(manifest: Manifest, folder: Path, device: Device | None = None) -> Worker:
    """Load the model, and any draft model, on `device` or else on their back end's own."""
    device = device or open_device(manifest, folder)
    advice = partial(memory_advice, manifest, folder, device, free=device.free_bytes())
    with advice():
        runners = [_open_runner(manifest, folder, device)]
        if manifest.draft_model is not None:
            # A draft model shares each request's sampling settings and noise.
            runners.append(_open_runner(manifest.draft_model, folder, device, runners[0].settings))
    worker = Worker(manifest, runners, advice)

    graphs = runners[0].executor.graphs
    if graphs is not None and not graphs.captures_in_service:
        # This executor cannot capture while it serves requests, so it must do so now.
        is_follower = device.group is not None and device.group.rank > 0
        worker.warm_up(Reporter(quiet=is_follower))
    return worker


def _open_runner(
    manifest: Manifest, folder: Path, device: Device, settings: SamplingSettings | None = None
) -> Runner:
    executor = open_executor(manifest, folder, device)
    with device.scope():
        runner = Runner(manifest, executor, settings)
        if executor.machine is not None:
            self_check(manifest, folder, runner, executor.machine)
    return runner

"""From an engine folder to a worker that is ready for batches."""

from functools import partial
from pathlib import Path

from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.executors import open_device, open_executor
from redraft.runtime.worker.memory import memory_advice
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.self_check import self_check
from redraft.runtime.worker.worker import Worker


def open_worker(manifest: Manifest, folder: Path, device: Device | None = None) -> Worker:
    device, runners = device or open_device(manifest, folder), list[Runner]()
    advice = partial(memory_advice, manifest, folder, device, device.free_bytes())
    for graph in filter(None, (manifest, manifest.draft_model)):
        with advice():
            executor = open_executor(graph, folder, device)
            with device.scope():
                # A draft model shares each request's settings and noise.
                runners.append(Runner(graph, executor, runners[0].settings if runners else None))
                if executor.machine is not None:
                    self_check(graph, folder, runners[-1], executor.machine)
    worker = Worker(manifest, runners, advice)
    graphs = runners[0].executor.graphs
    if graphs is not None and not graphs.captures_in_service:
        worker.warm_up(Reporter(quiet=bool(device.group and device.group.rank)))
    return worker

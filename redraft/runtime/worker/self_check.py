"""The first load of a plan on a GPU: find what works there, keep that, and remember it.

Two things that NVIDIA documents, and that fast steps depend on, have each a slower way round:
a stage over no rows, and capturing a step as a CUDA graph.
"""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.errors import EngineError
from redraft.format.manifest import PLAN, SELF_CHECK, Manifest
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.batch import Admit, Batch, Output, Place
from redraft.runtime.worker.kv_cache.cache import PagedCache
from redraft.runtime.worker.runner import Runner

# The share by which logits may differ. On SmolLM2-135M two bf16 attention kernels differ by 0.03,
# and bf16 from fp32 by 0.06. A replay that does nothing differs by 1.
_ROUNDING = 0.3
_OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)
_UNFINISHED = "the check did not come to an end"
_CONSEQUENCES = {
    "empty_stages": "every optional stage runs in every step",
    "cuda_graphs": "steps are launched without CUDA graphs",
}

Findings = dict[str, str | None]  # for each of those that was tried, why it is off, or None


class _Record(NamedTuple):
    """The file in which the findings are kept, and the machine and plan that they are about."""

    path: Path
    setting: str

    def read(self) -> Findings:
        with suppress(OSError, ValueError, LookupError, TypeError):
            found = json.loads(self.path.read_bytes())[self.setting]
            return {feature: found[feature] for feature in _CONSEQUENCES if feature in found}
        return {}

    def write(self, findings: Findings) -> None:
        with suppress(OSError):  # a folder that cannot be written is checked at every load
            self.path.write_text(json.dumps({self.setting: findings}))


def self_check(manifest: Manifest, folder: Path, runner: Runner, machine: str) -> None:
    """Leave `runner` using only what works. `machine` names the GPU and the library."""
    plan = manifest.prefix + PLAN
    setting = f"{machine}, plan {manifest.files[plan].crc32:08x}"
    record = _Record(folder / manifest.prefix / SELF_CHECK, setting)
    findings, group = record.read(), runner.executor.device.group
    if group and manifest.ranks > 1:  # the ranks must all make the same trials
        findings = group.share(findings)
    if len(known := dict(findings)) < len(_CONSEQUENCES):
        try:
            _try_the_rest(manifest, runner, findings, record)
        except (KeyboardInterrupt, *_OUT_OF_MEMORY):  # which say nothing of the plan
            record.write(known)
            raise
        except (EngineError, RuntimeError) as cause:
            if group and group.is_aborted:  # so the fault was another rank's
                record.write(known)
                raise
            problem = f"{folder / plan} fails its first steps on {machine}: {cause}"
            if _off(findings) != _off(known):
                raise EngineError(f"{problem} Load it again, to go without what failed.") from cause
            raise manifest.refusal(folder, problem) from cause
    _use(manifest, runner, _off(findings))
    for feature in _off(findings):
        warnings.warn(
            f"On {machine} this plan is slower than it could be: {_CONSEQUENCES[feature]}, since "
            f"{findings[feature]}. To check again, remove {record.path}.",
            stacklevel=1,
        )


def _try_the_rest(manifest: Manifest, runner: Runner, findings: Findings, record: _Record) -> None:
    def trial() -> Tensor:
        """With all that is known to work, and no more."""
        untried = [feature for feature in _CONSEQUENCES if feature not in findings]
        _use(manifest, runner, [*_off(findings), *untried])
        return _known_steps(manifest, runner)

    group = runner.executor.device.group if manifest.ranks > 1 else None
    if manifest.format_version == 1:  # with no empty stage it would merge chains into a prompt
        findings["empty_stages"] = None
    try:
        expected = trial()
    except EngineError:
        if "empty_stages" in findings:
            raise
        findings["empty_stages"] = None  # it is the way round that fails
        expected = trial()
    if not expected.isfinite().all():
        return  # the model overflows, which each request will report. Nothing can be compared
    for feature in [feature for feature in _CONSEQUENCES if feature not in findings]:
        record.write(findings | {feature: _UNFINISHED})  # in case it takes the process down
        findings[feature] = None
        fault = _fault_in(trial, expected)
        if group and group.any(fault is not None):  # or they would go on in different ways
            fault = fault or "a trial failed on another rank"
        if fault:
            findings[feature] = fault
            record.write(findings)
            trial()  # after some faults CUDA refuses all work in this process
    record.write(findings)


def _fault_in(trial: Callable[[], Tensor], expected: Tensor) -> str | None:
    try:
        if not ((trial() - expected).norm(dim=1) <= _ROUNDING * expected.norm(dim=1)).all():
            raise EngineError("the logits came out different")
    except (EngineError, RuntimeError, UserWarning) as cause:
        if any(isinstance(each, _OUT_OF_MEMORY) for each in (cause, cause.__context__)):
            raise MemoryError from cause
        return f"a trial failed ({str(cause).rstrip('.')})"
    return None


def _off(findings: Findings) -> list[str]:
    return [feature for feature, fault in findings.items() if fault]


def _use(manifest: Manifest, runner: Runner, off: list[str]) -> None:
    graphs = runner.executor.graphs
    assert graphs is not None
    runner.executor.device.synchronize()
    graphs.clear()
    graphs.capturable = "cuda_graphs" not in off
    runner.padding.empty_stages = "empty_stages" not in off
    runner.cache.clear_row(0)
    if isinstance(runner.cache, PagedCache):
        for block in _blocks(manifest):
            runner.cache.clear_block(block)


def _blocks(manifest: Manifest) -> list[int]:
    return [*range(1, 2 + (1 + manifest.max_nodes) // manifest.block_size)]


def _known_steps(manifest: Manifest, runner: Runner) -> Tensor:
    """The root's logits in a step of one node and in one of the most, the last time each is run."""
    graphs = runner.executor.graphs
    assert graphs is not None
    logits, runs = [], 1 + graphs.runs_to_settle * graphs.capturable
    with graphs.preparing(), warnings.catch_warnings():
        warnings.filterwarnings("error", "redraft goes on without")
        for nodes in {1, manifest.max_nodes}:
            logits.append([_known_step(manifest, runner, nodes) for _ in range(runs)][-1])
    return torch.stack(logits)


def _known_step(manifest: Manifest, runner: Runner, nodes: int) -> Tensor:
    def run(batch: Batch) -> Output:
        runner.submit(batch)
        return runner.collect().outputs[0]

    # The root is forced, so that rounding cannot give two trials different ones.
    runner.settings.admit(Admit(0, SamplingParams(force_eos=True), 0, [0], 1, max_tokens=1))
    first, second = ([Place(0, _blocks(manifest), start)] for start in (0, 1))
    root = run(Batch("prefill", first, [0], [1], [[0]])).tokens or [0]
    if "skippable_rows" in manifest.signature.tensors:  # then whole sublayers run over no rows
        run(Batch("draft", second, [0], [1], [root]))
    logits = runner.buffers.results["logits"].flat[: manifest.vocab_size]
    logits.zero_()  # or a replay that does nothing would leave the last run's
    output = run(Batch("decode", second, [0], [nodes], node_scores=[[0.0]]))
    found, picks = logits.to("cpu", copy=True), output.tokens
    if output.finite and not (picks and picks[0] in torch.where(found == found.max())[0]):
        raise EngineError("a greedy step did not pick the likeliest token")
    return found

"""The first load of a plan on a GPU: find what works there, keep that, and remember it.

Fast steps depend on two features that NVIDIA documents: running a stage over no rows, and
capturing a step as a CUDA graph. Each has a slower way round. The check runs a few known steps
without them, and then turns them on one at a time and compares the logits.
"""

import json
import warnings
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.errors import EngineError
from redraft.format.manifest import PLAN, SELF_CHECK, Manifest
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker import old_engines
from redraft.runtime.worker.batch import Admit, Batch, Feed, Output, Place
from redraft.runtime.worker.kv_cache.cache import PagedCache
from redraft.runtime.worker.runner import Runner

# The share by which logits may differ. On SmolLM2-135M two bf16 attention kernels differ by 0.03,
# and bf16 from fp32 by 0.06. A replay that does nothing differs by 1.
_ROUNDING = 0.3
_OUT_OF_MEMORY = (MemoryError, torch.OutOfMemoryError)
_UNFINISHED = "the check did not come to an end"
# The features, in the order in which they are tried, and what it costs to go without each.
_FEATURES = {
    "empty_stages": "every optional stage runs in every step",
    "cuda_graphs": "steps are launched without CUDA graphs",
}

# For each feature that has been tried: why it is off, or None if it works.
Findings = dict[str, str | None]


class _FindingsFile(NamedTuple):
    path: Path
    key: str  # names the machine and the plan. Findings about any other are ignored

    def read(self) -> Findings:
        with suppress(OSError, ValueError, LookupError, TypeError):  # it is missing or damaged
            stored = json.loads(self.path.read_bytes())[self.key]
            return {feature: stored[feature] for feature in _FEATURES if feature in stored}
        return {}

    def write(self, findings: Findings) -> None:
        with suppress(OSError):  # a folder that cannot be written is checked at every load
            self.path.write_text(json.dumps({self.key: findings}))


def self_check(manifest: Manifest, folder: Path, runner: Runner, machine: str) -> None:
    """Leave `runner` using only the features that work. `machine` names the GPU and the library."""
    plan = manifest.prefix + PLAN
    key = f"{machine}, plan {manifest.files[plan].crc32:08x}"
    file = _FindingsFile(folder / manifest.prefix / SELF_CHECK, key)
    findings = file.read()
    group = runner.executor.device.group
    if group is not None and manifest.ranks > 1:  # the ranks must all make the same trials
        findings = group.broadcast_object(findings)

    if _untried(findings):
        earlier_findings = dict(findings)
        try:
            _try_features(manifest, runner, findings, file)
        except (KeyboardInterrupt, *_OUT_OF_MEMORY):  # which say nothing of the plan
            file.write(earlier_findings)
            raise
        except (EngineError, RuntimeError) as cause:
            if group is not None and group.is_aborted:  # so the fault was another rank's
                file.write(earlier_findings)
                raise
            problem = f"{folder / plan} fails its first steps on {machine}: {cause}"
            if _failed(findings) != _failed(earlier_findings):
                raise EngineError(f"{problem} Load it again, to go without what failed.") from cause
            raise manifest.refusal(folder, problem) from cause

    _reset(manifest, runner, features_off=_failed(findings))
    for feature in _failed(findings):
        warnings.warn(
            f"On {machine} this plan is slower than it could be: {_FEATURES[feature]}, since "
            f"{findings[feature]}. To check again, remove {file.path}.",
            stacklevel=1,
        )


def _failed(findings: Findings) -> list[str]:
    return [feature for feature, fault in findings.items() if fault]


def _untried(findings: Findings) -> list[str]:
    return [feature for feature in _FEATURES if feature not in findings]


def _try_features(
    manifest: Manifest, runner: Runner, findings: Findings, file: _FindingsFile
) -> None:
    """Try each feature that `findings` lacks, and add the result both to it and to the file."""
    group = runner.executor.device.group if manifest.ranks > 1 else None
    if old_engines.needs_empty_stages(manifest):
        findings["empty_stages"] = None
    try:
        expected = _run_trial(manifest, runner, findings)
    except EngineError:
        if "empty_stages" in findings:
            raise
        # It is the slower way round that fails, so the reference has to use empty stages.
        findings["empty_stages"] = None
        expected = _run_trial(manifest, runner, findings)
    if not expected.isfinite().all():
        return  # the model overflows, which each request will report. Nothing can be compared

    for feature in _untried(findings):
        file.write(findings | {feature: _UNFINISHED})  # in case the trial ends the process
        findings[feature] = None  # which turns it on
        fault = _fault_in_trial(manifest, runner, findings, expected)
        if group is not None and group.any(fault is not None):
            # All ranks must turn it off together.
            fault = fault or "a trial failed on another rank"
        if fault:
            findings[feature] = fault
            file.write(findings)
            # After some faults CUDA refuses all work in this process. If so, this raises.
            _run_trial(manifest, runner, findings)
    file.write(findings)


def _fault_in_trial(
    manifest: Manifest, runner: Runner, findings: Findings, expected: Tensor
) -> str | None:
    """Run a trial, and return why it failed, or None if it gave the expected logits."""
    try:
        difference = _run_trial(manifest, runner, findings) - expected
        if not (difference.norm(dim=1) <= _ROUNDING * expected.norm(dim=1)).all():
            raise EngineError("the logits came out different")
    except (EngineError, RuntimeError, UserWarning) as cause:
        if isinstance(cause, _OUT_OF_MEMORY) or isinstance(cause.__context__, _OUT_OF_MEMORY):
            raise MemoryError from cause
        return f"a trial failed ({str(cause).rstrip('.')})"
    return None


def _run_trial(manifest: Manifest, runner: Runner, findings: Findings) -> Tensor:
    """Run the known steps with only the features that `findings` says work.

    Return the root's logits in a step of one node and in a step of the largest tree.
    """
    _reset(manifest, runner, features_off=_failed(findings) + _untried(findings))
    graphs = runner.executor.graphs
    assert graphs is not None
    # With CUDA graphs, the step that counts must be a replay.
    runs_before_replay = graphs.runs_to_settle if graphs.capturable else 0
    logits = []
    with graphs.preparing(), warnings.catch_warnings():
        warnings.filterwarnings("error", "redraft goes on without")  # a capture that failed
        for nodes in {1, manifest.max_nodes}:
            for _ in range(runs_before_replay):
                _run_known_step(manifest, runner, nodes)
            logits.append(_run_known_step(manifest, runner, nodes))
    return torch.stack(logits)


def _run_known_step(manifest: Manifest, runner: Runner, nodes: int) -> Tensor:
    """Prefill one token, decode a tree of `nodes` nodes, and return the root's logits."""

    def run(batch: Batch) -> Output:
        runner.submit(batch)
        return runner.collect().outputs[0]

    # The root is forced, so that rounding cannot give two trials different ones.
    params = SamplingParams(force_eos=True)
    admit = Admit(seq_slot=0, params=params, seed=0, tokens=[0], prompt_length=1, max_tokens=1)
    runner.settings.admit(admit)
    blocks = _trial_blocks(manifest)
    at_start = Place(row=0, blocks=blocks, start=0)
    after_prompt = Place(row=0, blocks=blocks, start=1)
    # In a chunk that does not end its prompt, the LM head runs over no rows.
    run(Batch.of_feed(at_start, seq_slot=0, feed=Feed([0], next_token=0)))
    prefill = run(Batch.of_feed(at_start, seq_slot=0, feed=Feed([0])))
    if "skippable_rows" in manifest.signature.tensors:
        # In a draft call, whole sublayers run over no rows.
        root = Feed(prefill.tokens or [0])
        run(Batch.of_feed(after_prompt, seq_slot=0, feed=root)._replace(kind="draft"))

    logits_on_device = runner.buffers.results["logits"].flat[: manifest.vocab_size]
    logits_on_device.zero_()  # or a replay that does nothing would leave the last run's
    output = run(Batch([after_prompt], seq_slots=[0], sizes=[nodes]))
    logits = logits_on_device.to("cpu", copy=True)
    if output.finite:
        (likeliest,) = torch.where(logits == logits.max())
        if not output.tokens or output.tokens[0] not in likeliest:
            raise EngineError("a greedy step did not pick the likeliest token")
    return logits


def _reset(manifest: Manifest, runner: Runner, features_off: list[str]) -> None:
    """Drop the runner's graphs and what a trial cached, and turn on all other features."""
    graphs = runner.executor.graphs
    assert graphs is not None
    runner.executor.device.synchronize()
    graphs.clear()
    graphs.capturable = "cuda_graphs" not in features_off
    runner.padding.empty_stages = "empty_stages" not in features_off
    runner.cache.clear_row(0)
    if isinstance(runner.cache, PagedCache):
        runner.cache.clear_blocks(_trial_blocks(manifest))


def _trial_blocks(manifest: Manifest) -> list[int]:
    """Return blocks enough for one token and the largest tree. Block 0 is never a request's."""
    count = 1 + (1 + manifest.max_nodes) // manifest.block_size
    return list(range(1, 1 + count))

"""`redraft profile`: where the time of a prompt step and of a decode step goes."""

import re
import shlex
import shutil
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from redraft import checks
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import BackendError, EngineError, OptionError
from redraft.format.kernel_list import KernelList, read_kernels
from redraft.format.manifest import KERNELS, PLAN, TOKENIZER, FileRecord, Manifest
from redraft.format.paths import user_path, writing
from redraft.models.spec import from_json
from redraft.plugins.stages import STAGES
from redraft.progress import Reporter
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.executors import Executor, open_device, open_executor, opening
from redraft.tools.profiling import trtexec
from redraft.tools.profiling.estimate import StageEstimate, estimate
from redraft.tools.profiling.profilers import time_step
from redraft.tools.profiling.samples import Load, blocks_per_request, samples
from redraft.tools.prompts import load_cases

_CONTEXT = 1024
_STAGE_IN_A_NAME = re.compile(rf"\b({'|'.join(STAGES)})/")


@dataclass(frozen=True)
class StepProfile:
    batch_size: int
    nodes: int
    context: int
    command: str | None  # for a plan
    step_ms: float | None  # with no profiler attached; None if nothing was timed
    stage_ms: dict[str, float]
    estimate: dict[str, StageEstimate]  # by stage, for a plan that has its kernel list


def profile_engine(
    folder: Path,
    out: Path,
    show_command: Callable[[str], None],
    reporter: Reporter,
    *,
    batch_size: int = 1,
    context: int | None = None,
    nodes: int | None = None,
) -> dict[str, StepProfile]:
    folder, out = user_path(folder).resolve(), user_path(out).resolve()
    with opening(folder) as manifest:  # throughout, since a profiler may load the files again
        if manifest.ranks > 1:
            raise EngineError(
                f"{folder} is split over {manifest.ranks} ranks, and a profile runs one alone. "
                "Profile a build without --tp-size, or trace `redraft bench` with Nsight Systems."
            )
        load = _checked_load(manifest, batch_size, context, nodes)
        return _profile(manifest, folder, out, load, show_command, reporter)


def _checked_load(
    manifest: Manifest, batch_size: int, context: int | None, nodes: int | None
) -> Load:
    longest = manifest.max_seq_len - 1
    load = Load(
        checks.integer("batch_size", batch_size, 1, manifest.max_batch_size),
        checks.integer("context", context or min(_CONTEXT, longest), 1, longest),
        checks.integer("tree_size", nodes or manifest.max_nodes, 1, manifest.max_nodes),
    )
    fitting = (manifest.cache_blocks - 1) // blocks_per_request(manifest, load.context)
    if manifest.cache_blocks and fitting < batch_size:
        raise OptionError(
            f"The engine's pool holds only {fitting} requests of {load.context} tokens. "
            "Lower --batch-size or --context."
        )
    return load


def _profile(
    manifest: Manifest,
    folder: Path,
    out: Path,
    load: Load,
    show_command: Callable[[str], None],
    reporter: Reporter,
) -> dict[str, StepProfile]:
    is_plan = manifest.recipe.backend == "tensorrt"
    _check_out(out, folder, is_plan)
    tokenizer = Tokenizer(folder) if TOKENIZER in manifest.files else None
    text = [token for case in load_cases(None, manifest, tokenizer) for token in case.tokens]
    kernels = _kernel_list(manifest, folder, reporter) if is_plan else {}
    has_program = is_plan and shutil.which(trtexec.program(manifest)) is not None
    executor = None if has_program else _try_to_open(manifest, folder, reporter)

    device = executor.device if executor else Cpu()
    profiles, script = {}, []
    with device.scope():
        for sample in samples(manifest, device, text, load, will_run=executor is not None):
            with writing(out, "--out", OptionError):
                files = trtexec.write_inputs(manifest, sample, out)
            words, timed = trtexec.command(manifest, folder / PLAN, sample, files), None
            if is_plan:
                show_command(shlex.join(words))
                script.append(trtexec.portable_command(manifest, folder / PLAN, sample, files, out))
                with writing(out, "--out", OptionError):
                    trtexec.write_script(script, out)
            if has_program or executor:
                with reporter.task(f"Timing the {sample.name} step"):
                    if executor:
                        timed = time_step(manifest, folder, executor, sample)
                    else:
                        timed = trtexec.run(words, out / sample.name)
            step, listed = from_json(manifest.step), kernels.get(sample.profile)
            profiles[sample.name] = StepProfile(
                batch_size=sample.axes["batch"],
                nodes=sample.axes["nodes"],
                context=load.context,
                command=shlex.join(words) if is_plan else None,
                step_ms=timed.step_ms if timed else None,
                stage_ms=by_stage(timed.layers) if timed else {},
                estimate=estimate(listed, step, sample.axes, load.context) if listed else {},
            )
    reporter.say(f"The inputs are in {out}.")
    if is_plan:
        reporter.say(f"To time the plan elsewhere, copy both folders and run {trtexec.SCRIPT}.")
    return profiles


def _kernel_list(manifest: Manifest, folder: Path, reporter: Reporter) -> KernelList:
    if KERNELS not in manifest.files:
        reporter.say("This plan was built without a kernel list, so there is no estimate.")
        return {}
    path = folder / KERNELS
    if not path.is_file() or FileRecord.of(path) != manifest.files[KERNELS]:
        raise manifest.refusal(folder, f"{path} is missing or damaged.")
    return read_kernels(path)


def by_stage(layers: list[tuple[str, float]]) -> dict[str, float]:
    """A layer that was fused from several stages counts for the one with most nodes in it."""
    totals = dict.fromkeys((*STAGES, "other"), 0.0)
    for names, ms in layers:
        commonest = Counter(_STAGE_IN_A_NAME.findall(names)).most_common(1)
        totals[commonest[0][0] if commonest else "other"] += ms
    return totals


def _check_out(out: Path, folder: Path, is_plan: bool) -> None:
    if out.is_relative_to(folder):
        raise OptionError(
            "--out lies inside the engine, which may hold nothing else. Choose another."
        )
    if is_plan and any(mark in str(out) for mark in trtexec.UNQUOTABLE):
        raise OptionError(
            f"trtexec cannot read inputs from {out}, since the path has a comma, a colon or a "
            "single quote. Choose another --out."
        )


def _try_to_open(manifest: Manifest, folder: Path, reporter: Reporter) -> Executor | None:
    try:
        return open_executor(manifest, folder, open_device(manifest, folder))
    except (BackendError, EngineError) as cause:
        reporter.say(f"The engine cannot run here: {cause}")
        return None

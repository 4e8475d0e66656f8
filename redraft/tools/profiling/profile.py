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
from redraft.tools.profiling.samples import DecodeLoad, blocks_per_request, sample_steps
from redraft.tools.prompts import load_cases

_DEFAULT_CONTEXT = 1024
_STAGE_IN_A_NAME = re.compile(rf"\b({'|'.join(STAGES)})/")


@dataclass(frozen=True)
class StepProfile:
    batch_size: int
    nodes: int
    context: int
    command: str | None  # the trtexec command that times it, for a plan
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
    """Profile the steps "prompt" and "decode", and write their inputs to `out`.

    For a plan, `show_command` is given each step's trtexec command before that step is timed.
    """
    folder = user_path(folder).resolve()
    out = user_path(out).resolve()
    # The folder is held open throughout, since a profiler may load the files again.
    with opening(folder) as manifest:
        if manifest.ranks > 1:
            raise EngineError(
                f"{folder} is split over {manifest.ranks} ranks, and a profile runs one alone. "
                "Profile a build without --tp-size, or trace `redraft bench` with Nsight Systems."
            )
        load = _checked_load(manifest, batch_size, context, nodes)
        return _profile(manifest, folder, out, load, show_command, reporter)


def _checked_load(
    manifest: Manifest, batch_size: int, context: int | None, nodes: int | None
) -> DecodeLoad:
    """Fill in the defaults, and refuse a load that the engine has no room for."""
    longest = manifest.max_seq_len - 1
    load = DecodeLoad(
        batch_size=checks.integer("batch_size", batch_size, 1, manifest.max_batch_size),
        context=checks.integer("context", context or min(_DEFAULT_CONTEXT, longest), 1, longest),
        nodes=checks.integer("tree_size", nodes or manifest.max_nodes, 1, manifest.max_nodes),
    )
    most_requests = (manifest.cache_blocks - 1) // blocks_per_request(manifest, load.context)
    if manifest.cache_blocks and most_requests < batch_size:
        raise OptionError(
            f"The engine's pool holds only {most_requests} requests of {load.context} tokens. "
            "Lower --batch-size or --context."
        )
    return load


def _profile(
    manifest: Manifest,
    folder: Path,
    out: Path,
    load: DecodeLoad,
    show_command: Callable[[str], None],
    reporter: Reporter,
) -> dict[str, StepProfile]:
    is_plan = manifest.backend.compiles_plan
    _check_out(out, folder, is_plan)
    tokenizer = Tokenizer(folder) if TOKENIZER in manifest.files else None
    text = [token for case in load_cases(None, manifest, tokenizer) for token in case.tokens]
    kernels = _kernel_list(manifest, folder, reporter) if is_plan else {}
    # trtexec times a plan if it is installed. Otherwise the engine is timed here, if it can run.
    has_trtexec = is_plan and shutil.which(trtexec.program(manifest)) is not None
    executor = None if has_trtexec else _try_to_open(manifest, folder, reporter)
    device = executor.device if executor else Cpu()

    plan = folder / PLAN
    profiles = {}
    script_commands = []
    with device.scope():
        for sample in sample_steps(manifest, device, text, load, will_run=executor is not None):
            with writing(out, "--out", OptionError):
                files = trtexec.write_inputs(manifest, sample, out)
            command = trtexec.command(manifest, plan, sample, files)
            if is_plan:
                show_command(shlex.join(command))
                script_commands.append(trtexec.portable_command(manifest, plan, sample, files, out))
                with writing(out, "--out", OptionError):
                    trtexec.write_script(script_commands, out)

            timing = None
            if has_trtexec or executor:
                with reporter.task(f"Timing the {sample.name} step"):
                    if executor:
                        timing = time_step(manifest, folder, executor, sample)
                    else:
                        timing = trtexec.run(command, out / sample.name)

            estimates = {}
            step_kernels = kernels.get(sample.profile)
            if step_kernels:
                step_config = from_json(manifest.step)
                estimates = estimate(step_kernels, step_config, sample.axes, load.context)
            profiles[sample.name] = StepProfile(
                batch_size=sample.axes["batch"],
                nodes=sample.tensors.shape.width,
                context=load.context,
                command=shlex.join(command) if is_plan else None,
                step_ms=timing.step_ms if timing else None,
                stage_ms=_ms_by_stage(timing.layers) if timing else {},
                estimate=estimates,
            )
    reporter.say(f"The inputs are in {out}.")
    if is_plan:
        reporter.say(f"To time the plan elsewhere, copy both folders and run {trtexec.SCRIPT}.")
    return profiles


def _kernel_list(manifest: Manifest, folder: Path, reporter: Reporter) -> KernelList:
    """The plan's kernels for each optimization profile, or none if the build listed none."""
    if KERNELS not in manifest.files:
        reporter.say("This plan was built without a kernel list, so there is no estimate.")
        return {}
    path = folder / KERNELS
    if not path.is_file() or FileRecord.of(path) != manifest.files[KERNELS]:
        raise manifest.refusal(folder, f"{path} is missing or damaged.")
    return read_kernels(path)


def _ms_by_stage(layers: list[trtexec.LayerTime]) -> dict[str, float]:
    """Add up the layers' times by the stage that their names mention.

    A layer that was fused from several stages counts for the one with most nodes in it.
    """
    totals = dict.fromkeys((*STAGES, "other"), 0.0)
    for layer in layers:
        mentions = Counter(_STAGE_IN_A_NAME.findall(layer.name))
        stage = max(mentions, key=lambda name: mentions[name], default="other")
        totals[stage] += layer.ms
    return totals


def _check_out(out: Path, folder: Path, is_plan: bool) -> None:
    """Refuse a folder for the inputs that lies in the engine, or that trtexec cannot read."""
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
    """Load the engine, or report why this machine cannot and return None."""
    try:
        return open_executor(manifest, folder, open_device(manifest, folder))
    except (BackendError, EngineError) as cause:
        reporter.say(f"The engine cannot run here: {cause}")
        return None

"""`redraft profile`: its flags, and the tables that it prints."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from redraft.cli.common import AsJson, EngineFolder, print_json, print_table
from redraft.progress import Reporter, human_size, printable

if TYPE_CHECKING:
    from redraft.tools.profiling.profile import StepProfile


def profile(
    folder: EngineFolder,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="For the inputs. Default: DIR.profile, beside it.")
    ] = None,
    context: Annotated[
        int | None, Option(min=1, help="Tokens before the decode step. Default: up to 1024.")
    ] = None,
    tree_size: Annotated[
        int | None, Option(min=1, help="Nodes in the decode step. Default: the engine's most.")
    ] = None,
    batch_size: Annotated[int, Option(min=1, help="Requests in the decode step.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Time a prompt step and a decode step by stage. For a plan, estimate the bytes that
    each moves, and print the trtexec commands."""
    from redraft.tools.profiling.profile import profile_engine

    def show_command(command: str) -> None:
        if not as_json:
            print(printable(command), flush=True)

    reporter = Reporter()
    if out is None:
        out = Path(f"{folder.expanduser().resolve()}.profile")
    profiles = profile_engine(
        folder, out, show_command, reporter, batch_size=batch_size, context=context, nodes=tree_size
    )
    if as_json:
        print_json({name: asdict(step) for name, step in profiles.items()})
    else:
        for name, step in profiles.items():
            title = f"The {name} step, {step.nodes} nodes at a context of {step.context}"
            if step.batch_size > 1:
                title += f", for {step.batch_size} requests"
            _print_estimate(title, step)
            _print_times(title, step)
    if all(step.step_ms is None for step in profiles.values()):
        reporter.say("Nothing was timed. Run this again on a machine that can load the engine.")


def _print_estimate(title: str, step: "StepProfile") -> None:
    """Print the bytes that each stage's kernels move, if the engine has a kernel list."""
    if not step.estimate:
        return
    rows = [("stage", "kernels", "bytes", "least")]
    for name, stage in step.estimate.items():
        kernels = len(stage.kernels)
        rows.append((name, str(kernels), human_size(stage.bytes), human_size(stage.least_bytes)))

    stages = step.estimate.values()
    total_kernels = sum(len(stage.kernels) for stage in stages)
    total_bytes = sum(stage.bytes for stage in stages)
    total_least = sum(stage.least_bytes for stage in stages)
    rows.append(("in all", str(total_kernels), human_size(total_bytes), human_size(total_least)))
    print(f"{title}: an estimate of {total_bytes / total_least:.2f} times the least bytes.")
    print_table("", rows)


def _print_times(title: str, step: "StepProfile") -> None:
    """Print each stage's time, if the step was timed."""
    if step.step_ms is None:
        return
    total_ms = sum(step.stage_ms.values())
    rows = [("stage", "ms", "share")]
    for stage, ms in step.stage_ms.items():
        share = ms / total_ms if total_ms else 0.0
        rows.append((stage, f"{ms:.3f}", f"{share:.1%}"))
    print(f"{title}: {step.step_ms:.3f} ms with no profiler attached.")
    print_table("", rows)

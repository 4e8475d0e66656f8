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

    reporter, out = Reporter(), out or Path(f"{folder.expanduser().resolve()}.profile")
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
    if not step.estimate:
        return
    rows = {name: (len(s.kernels), s.bytes, s.least_bytes) for name, s in step.estimate.items()}
    kernels, moved, least = map(sum, zip(*rows.values(), strict=True))
    rows["in all"] = (kernels, moved, least)
    print(f"{title}: an estimate of {moved / least:.2f} times the least bytes.")
    cells = [(name, str(count), *map(human_size, sizes)) for name, (count, *sizes) in rows.items()]
    print_table("", [("stage", "kernels", "bytes", "least"), *cells])


def _print_times(title: str, step: "StepProfile") -> None:
    if step.step_ms is None:
        return
    total = sum(step.stage_ms.values()) or 1
    rows = [(stage, f"{ms:.3f}", f"{ms / total:.1%}") for stage, ms in step.stage_ms.items()]
    print(f"{title}: {step.step_ms:.3f} ms with no profiler attached.")
    print_table("", [("stage", "ms", "share"), *rows])

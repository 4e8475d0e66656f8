"""`redraft train`: its flags, and the score that it prints."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from redraft.cli.common import Model, flags_of
from redraft.progress import Reporter, printable
from redraft.training.options import TrainingOptions


@flags_of(TrainingOptions)
def train(
    model: Model,
    out: Annotated[Path, Option(metavar="DIR", help="The drafter folder to write.")],
    **flags: Any,
) -> None:
    """Train a drafter for a checkpoint. If it is stopped, run it again to go on."""
    options = TrainingOptions(model, **flags)
    from redraft.training.train import train_drafter

    score = train_drafter(options, out, Reporter())
    if score is None:
        print("There was too little data to hold any out, so the drafter is not scored.")
    else:
        depths = ", ".join(f"{share:.0%}" for share in score.acceptance_by_depth)
        rates = ", ".join(
            f"{rate:.2f} at {nodes} nodes" for nodes, rate in score.tokens_per_step.items()
        )
        print(f"Held-out acceptance by depth: {depths}.\nTokens per step to expect: {rates}.")
    build_command = ["redraft", "build", model, "--drafter", str(out.absolute()), "--out", "engine"]
    if options.revision:
        build_command += ["--revision", options.revision]
    print(printable(f"Wrote {out}. Next: {shlex.join(build_command)}"))

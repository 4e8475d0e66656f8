"""The `redraft` command. Each subcommand imports torch only once it has work to do."""

import signal
import sys
from typing import Annotated

import typer

import redraft
from redraft.cli import bench, build, inspect, profile, run, serve, train, verify
from redraft.cli.streams import flush_or_discard, guarded_streams
from redraft.errors import RedraftError
from redraft.format.paths import describe
from redraft.progress import Reporter

EXIT_ERROR = 2  # A refusal has the same exit status as a usage error.

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(build.build)
app.command()(run.run)
app.command()(serve.serve)
app.command()(train.train)
app.command()(verify.verify)
app.command()(inspect.inspect)
app.command()(profile.profile)
app.command()(bench.bench)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"redraft {redraft.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Build LLM engines with speculative decoding inside, and run them."""


def main() -> None:
    """Run the command line. An expected error is printed as a message, with no traceback."""
    # These signals are turned into SystemExit, so that a build cleans up after itself.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        with guarded_streams():
            app(prog_name="redraft")
    except (RedraftError, OSError) as error:
        message = describe(error) if isinstance(error, OSError) else str(error)
        Reporter().say(f"Error: {message}")
        sys.exit(EXIT_ERROR)
    finally:
        flush_or_discard(sys.stderr)

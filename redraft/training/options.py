"""What `redraft train` is asked for."""

import math
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from redraft.checks import Flag, Rule, integers, numbers, one_of, validate_fields
from redraft.errors import OptionError
from redraft.format.recipe import REVISION_HELP

DEFAULT_MINUTES = 30.0
# Shares of --minutes by which the data is written and the fitting is over. Scoring takes the rest.
DATA_DONE, FITTING_DONE = 0.7, 0.96
_FILE, _DIR = Rule(Path, "a path", metavar="FILE"), Rule(Path, "a path", metavar="DIR")
_MOST_TOKENS_PER_SECOND = 3200  # an estimate for a GPU: 64 answers at once, at 50 steps a second


@dataclass(frozen=True)
class TrainingOptions:
    model: str
    revision: Annotated[str | None, REVISION_HELP] = None
    data: Annotated[
        Path | None, _FILE, "Prompts or conversations. Default: the model writes its own."
    ] = None
    data_dir: Annotated[Path | None, _DIR, "Where the data is kept. Default: beside --out."] = None
    minutes: Annotated[
        float | None,
        numbers(0, 1e6, above=True),
        "The time to take. Default: 30, or no limit with --tokens.",
    ] = None
    tokens: Annotated[int | None, integers(1), "How much training data to use."] = None
    epochs: Annotated[int, integers(1), "Passes over the data, if time allows."] = 3
    apple_format: Annotated[Flag, "Store a whole head, as Apple's checkpoints do."] = False
    kind: Annotated[str, one_of(("redrafter", "eagle3")), "The drafter to train."] = "redrafter"

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.apple_format and self.kind != "redrafter":
            raise OptionError("--apple-format is a format of ReDrafters. Drop it, or drop --kind.")

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or (math.inf if self.tokens else DEFAULT_MINUTES))

    @property
    def most_tokens(self) -> float:
        """About as much data as the run can write."""
        return min(self.tokens or math.inf, self.seconds * DATA_DONE * _MOST_TOKENS_PER_SECOND)

    @property
    def command(self) -> str:
        """The command that makes this drafter, less the folders, which are the user's affair."""
        words = ["redraft", "train", self.model, "--out", "DIR"]
        words += ["--kind", self.kind] * (self.kind != "redrafter")
        for name in ("revision", "minutes", "tokens", "epochs"):
            if (value := getattr(self, name)) is not None:
                words += [f"--{name}", str(value)]
        words += ["--data", self.data.name] if self.data else []
        return shlex.join(words + ["--apple-format"] * self.apple_format)

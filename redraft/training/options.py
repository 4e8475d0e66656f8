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
# The shares of --minutes by which the data is written and the fitting ends. Scoring takes the rest.
DATA_DONE = 0.7
FITTING_DONE = 0.96
_FILE = Rule(Path, "a path", metavar="FILE")
_DIR = Rule(Path, "a path", metavar="DIR")
_MOST_TOKENS_PER_SECOND = 3200  # An estimate for a GPU: 64 answers at once, at 50 steps a second.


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
        """The time limit. There is none if --tokens is given without --minutes."""
        if self.minutes is not None:
            return 60 * self.minutes
        return math.inf if self.tokens else 60 * DEFAULT_MINUTES

    @property
    def most_tokens(self) -> float:
        """An estimate of the most tokens of data that the run can write."""
        return min(self.tokens or math.inf, self.seconds * DATA_DONE * _MOST_TOKENS_PER_SECOND)

    @property
    def command(self) -> str:
        """The command that trains this drafter. It is saved, so it omits the user's folders."""
        words = ["redraft", "train", self.model, "--out", "DIR"]
        if self.kind != "redrafter":
            words += ["--kind", self.kind]
        for name in ("revision", "minutes", "tokens", "epochs"):
            value = getattr(self, name)
            if value is not None:
                words += [f"--{name}", str(value)]
        if self.data:
            words += ["--data", self.data.name]
        if self.apple_format:
            words.append("--apple-format")
        return shlex.join(words)

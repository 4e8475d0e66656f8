"""What the ranks agree on: how long each waits, and what their messages mean."""

import math
import os
from enum import IntEnum

from redraft.errors import OptionError, RedraftError
from redraft.format.manifest import Manifest
from redraft.runtime.worker.group import Group

TIMEOUT_VARIABLE = "REDRAFT_RANK_TIMEOUT"
_DEFAULT_TIMEOUT = 120  # seconds. It is long, since a GPU's first step of a shape compiles kernels
LOADING_SECONDS = 3600.0
HEARTBEAT_SECONDS = 0.5

# The keys in the store at which the ranks meet.
STARTED = "started"  # counts the followers that have started
ALL_STARTED = "all started"  # the first rank sets it when they all have
FAILURE = "failure"  # the error of the first follower that failed

# The first rank sends the others a Batch, an Update, or this.
WARM_UP = "warm up"


class RankCommand(IntEnum):
    """What the first rank tells the others with each heartbeat."""

    CONTINUE = 0
    EXIT = 1
    FAIL = 2


class Heartbeat:
    """A small exchange, on a thread of its own, which fails if any rank has died or stalled."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._rank_timeout = rank_timeout()
        self._next_timeout = LOADING_SECONDS
        # Loading may hold the GIL for minutes, so the ranks wait longer while any of them loads.
        self.is_loading = True

    def beat(self, command: RankCommand = RankCommand.CONTINUE) -> RankCommand:
        """Wait for every rank's heartbeat, and return the command that the first rank gave."""
        values = [command, int(self.is_loading)]
        received, any_is_loading = self._group.heartbeat(values, self._next_timeout)
        if any_is_loading:
            self._next_timeout = LOADING_SECONDS
        else:
            self._next_timeout = self._rank_timeout + HEARTBEAT_SECONDS
        return RankCommand(received)


def rank_timeout() -> float:
    """Return the seconds after which a silent rank counts as stalled."""
    setting = os.environ.get(TIMEOUT_VARIABLE, _DEFAULT_TIMEOUT)
    try:
        seconds = float(setting)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= LOADING_SECONDS:
        raise OptionError(f"{TIMEOUT_VARIABLE} is {setting!r}. Give seconds, from 1 to 3600.")
    return seconds


def engine_identity(manifest: Manifest) -> object:
    """Return what the ranks compare, since on several machines each reads its own copy."""
    return manifest.recipe, manifest.model_fingerprint, manifest.step, manifest.libraries


def describe_failure(rank: int, cause: BaseException) -> str:
    """Return the sentence that tells a user which rank failed, and why."""
    reason = str(cause) if isinstance(cause, RedraftError) else repr(cause)
    return f"Rank {rank}: {reason}"

"""What the ranks agree on: how long each waits, and what their messages mean."""

import math
import os
from enum import IntEnum

from redraft.errors import OptionError
from redraft.format.manifest import Manifest
from redraft.runtime.worker.group import Group

PATIENCE_VARIABLE = "REDRAFT_RANK_TIMEOUT"
_PATIENCE = 120  # seconds. A GPU's first step of a shape compiles kernels
LOADING_SECONDS = 3600.0
PULSE_SECONDS = 0.5
STARTED, ALL_STARTED, FAILURE = "started", "all started", "failure"  # keys in the store
WARM_UP = "warm up"  # a message, as a Batch and an Update are


class Order(IntEnum):
    """What the first rank says with each pulse."""

    GO_ON, EXIT, FAIL = range(3)


class Heartbeat:
    """A small exchange, on a thread of its own, which fails if any rank has died or stalled."""

    def __init__(self, group: Group) -> None:
        self._group, self._patience, self._seconds = group, patience(), LOADING_SECONDS
        self.is_loading = True  # which may hold the interpreter's lock for minutes

    def beat(self, order: Order = Order.GO_ON) -> Order:
        given, any_loading = self._group.pulse([order, int(self.is_loading)], self._seconds)
        self._seconds = LOADING_SECONDS if any_loading else self._patience + PULSE_SECONDS
        return Order(given)


def patience() -> float:
    """The seconds after which a rank counts as stalled."""
    given = os.environ.get(PATIENCE_VARIABLE, _PATIENCE)
    try:
        seconds = float(given)
    except ValueError:
        seconds = math.nan
    if not 1 <= seconds <= LOADING_SECONDS:
        raise OptionError(f"{PATIENCE_VARIABLE} is {given!r}. Give seconds, from 1 to 3600.")
    return seconds


def identity(manifest: Manifest) -> object:
    """Ranks on several machines each read their own copy of the folder."""
    return manifest.recipe, manifest.model_fingerprint, manifest.step, manifest.libraries

"""What speculating has lately gained, and so whether the next step should try it."""

import math
from dataclasses import dataclass

# `python -m benchmarks.policy` varies these three on simulated machines and drafters. Halving or
# doubling any of them moves the mean speed there by less than 1%.
MEMORY = 32  # the steps after which old evidence counts for 1/e of its weight
PROBE_SHARE = 0.005  # the share of the time that may go to retrying a drafter that does not pay
EXPLORE_EVERY = 32  # one step in this many has half the tokens, which shows what a node costs
# Only a step without drafting shows what drafting costs. So as often, one goes without, unless the
# gain is over this many tokens for each row.
_SURE_GAIN = 0.5
_SURE_GAIN_UPDATE_EVERY = 8  # steps, since working a gain out takes the host's time

# On a CPU, looking up the host's own drafts takes about this share of a batch's step. Where the
# drafts gain less, only one step in a few has any.
_LOOKUP_SHARE = 0.04
_LOOKUP_PROBE_EVERY = 8


@dataclass
class DraftingPayoff:
    """What drafting has lately gained, at one batch size."""

    gain: float = 0.0  # in tokens for each row and step, net of the time that drafting takes
    steps_since_draft: int = 0  # that `gain` has been updated from
    drafts_in_a_row: int = 0  # by the graph's drafter

    @property
    def should_draft(self) -> bool:
        """A drafter that loses a tenth of a step is tried again after 20 steps, for example."""
        if self.drafts_in_a_row >= EXPLORE_EVERY and self.gain < _SURE_GAIN:
            return False
        return self.gain + self.steps_since_draft * PROBE_SHARE >= 0

    @property
    def needs_update(self) -> bool:
        return self.gain <= _SURE_GAIN or self.steps_since_draft >= _SURE_GAIN_UPDATE_EVERY

    def record(self, gain: float) -> None:
        # After a long pause this draft is the only recent evidence, so it counts for more.
        weight = 1 - math.exp(-self.steps_since_draft / MEMORY)
        self.gain += weight * (gain - self.gain)
        self.steps_since_draft = 0


@dataclass
class LookupPayoff:
    """What drafts of any kind have lately gained, at one batch size."""

    speedup: float = 1 + 2 * _LOOKUP_SHARE  # that the chosen trees promised over plain decoding
    steps_without: int = 0

    @property
    def should_look_up(self) -> bool:
        return self.speedup > 1 + _LOOKUP_SHARE or self.steps_without >= _LOOKUP_PROBE_EVERY

    def record(self, speedup: float) -> None:
        weight = 1 - math.exp(-(1 + self.steps_without) / MEMORY)
        self.speedup += weight * (speedup - self.speedup)
        self.steps_without = 0

"""What the runtime asks of a drafter that proposes from outside the step's graph."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from redraft.runtime.request_state import RequestState


class Chain(NamedTuple):
    """A run of D draft tokens. Tokens that only pad it to D score -inf."""

    tokens: list[int]
    scores: list[float]  # the log-probability of each prefix


class Budget(NamedTuple):
    """How far a drafter may go for one row."""

    length: int  # the most tokens to propose
    # Stop before a token that is less likely than this to be accepted. It is None if the request
    # has fixed its tree's size, and then the draft should have the full length.
    threshold: float | None


class Proposal(NamedTuple):
    """A drafter's chains of draft tokens, and what they cost."""

    chains: Mapping[int, list[Chain]]  # by row, the main chain first
    calls: int = 0  # of the engine
    seconds: float = 0.0  # that those calls took
    is_typical: bool = True  # False if a call compiled kernels or captured a CUDA graph


class HostDrafter(Protocol):
    def propose(self, requests: Sequence[RequestState], budgets: Mapping[int, Budget]) -> Proposal:
        """Propose for the rows that have a budget. `requests` are rows 0 to B-1, some of which
        may still be reading their prompts."""

    def reset(self) -> None:
        """Forget what is cached, since the worker has dropped all that its caches held."""

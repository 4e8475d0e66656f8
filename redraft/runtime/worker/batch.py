"""All that passes between the core and a worker. It is plain data, which can be pickled."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
from torch import Tensor

from redraft.runtime.outputs.results import Scores, TokenLogprobs
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.shapes import Kind, Shape

# The tokens on the way from a tree's root to one of its nodes, without the root's own token.
TokenPath = tuple[int, ...]
Ints = npt.NDArray[np.int64]
Floats = npt.NDArray[np.floating]


class Place(NamedTuple):
    """Where in the KV cache one request's new tokens go."""

    row: int  # of the batch, and of a linear cache
    blocks: Sequence[int]  # the request's block table, if the cache is paged
    start: int  # how many of its tokens are cached already


class Feed(NamedTuple):
    """Tokens that the host gives a row, each of which follows the one before."""

    tokens: Sequence[int]
    next_token: int | None = None  # the one after them, if it is known. Otherwise the model picks


class Chains(NamedTuple):
    """The host's drafts for every row of a call: C runs of D tokens, the best run first."""

    tokens: Ints  # [rows, C, D]
    scores: Floats  # the same shape: the log-probability of each prefix, or -inf for padding
    node_scores: Floats  # [rows, M], of the trees that they are merged into


class HostTree(NamedTuple):
    """A tree that the host made, to verify in place of the engine's own. Parents come first."""

    tokens: list[int]
    parents: list[int]  # -1 for the root
    masks: list[bytes]  # a bitmask of the tokens that may follow each node; empty if any may


class Batch(NamedTuple):
    """One call of the engine, over consecutive rows. Each list has an entry for each of them.

    A row that has a feed reads it. Any other verifies its tree, or sits out if its size is 0.
    The other fields count rows from the call's first.
    """

    places: Sequence[Place]
    seq_slots: Sequence[int]  # each request's index in the sampling tables
    sizes: Sequence[int]  # how many tokens it has in this call
    feeds: Mapping[int, Feed] = {}
    kind: Kind = "step"
    draft_rows: Sequence[int] = ()  # the rows for which the graph's own drafter proposes a tree
    chain_rows: Sequence[int] = ()  # the rows into whose trees the graph merges `chains`
    chains: Chains | None = None
    trees: Mapping[int, HostTree] = {}  # by row. In a row with a feed, its last token is the root
    draft_model: bool = False  # whether the call is for the draft model's graph and cache
    # These two are only for a call that has one row.
    targets: Sequence[int] = ()  # in a "score" call, the tokens to report log-probabilities of
    embeddings: Tensor | None = None  # [count, H], in the place of the feed's first tokens

    @classmethod
    def of_feed(cls, place: Place, seq_slot: int, feed: Feed) -> "Batch":
        """A call in which one request reads these tokens, alone."""
        return cls([place], [seq_slot], [len(feed.tokens)], feeds={0: feed})

    @property
    def tree_sizes(self) -> list[int]:
        """The nodes that each row verifies."""
        sizes = list(self.sizes)
        for row in self.feeds:
            sizes[row] = 0
        return sizes

    @property
    def pick_counts(self) -> list[int]:
        """At how many of each row's tokens the model picks: a tree's all, or a prompt's last."""
        counts = self.tree_sizes
        for row, feed in self.feeds.items():
            if feed.next_token is None and self.kind != "score":
                counts[row] = 1
        return counts


class Output(NamedTuple):
    """What a call gave one request."""

    cached: int  # how many more tokens its cache now holds
    finite: bool  # whether it ran without an overflow. If not, the fields below mean nothing
    tokens: list[int]  # the accepted draft tokens, then the model's own
    drafted: int = 0  # how many draft tokens were verified
    logprobs: list[TokenLogprobs] | None = None
    node_paths: Sequence[TokenPath] = ()  # of the tree that the graph drafted after a HostTree
    error: Exception | None = None  # what a logits processor raised


class Likely(NamedTuple):
    """The likeliest tokens after each token that had logits, the best first."""

    tokens: Ints  # [K, LIKELY]
    logits: Floats
    first_rows: Sequence[int]  # where among the K each of the batch's rows begins


class StepResult(NamedTuple):
    """What a call gave the whole batch."""

    outputs: list[Output]
    node_scores: Floats  # [rows, M], of the trees that were drafted for the next step
    shape: Shape  # the shape that the call was padded to
    seconds: float  # how long the device took
    scores: Scores | None = None  # only from a "score" call that has no targets
    is_typical: bool = True  # False if `seconds` includes compiling or capturing
    likely: Likely | None = None  # from an engine that recycles tokens, if any tree was the host's


class Admit(NamedTuple):
    """Give a request a row of the sampling tables. The worker then tracks the tokens it picks."""

    seq_slot: int
    params: SamplingParams
    seed: int
    tokens: Sequence[int]  # the prompt, and after a preemption the answer so far
    prompt_length: int
    max_tokens: int
    virtual_tokens: int = 0  # how many of the first `tokens` are only placeholders
    # For the other ranks of a split engine, whose `params` come without the logits processors.
    processors_on_first_rank: bool = False


class WritePrefix(NamedTuple):
    """Append the keys and values of a tuned prefix to a request's cache."""

    place: Place
    layers: Tensor  # [L, 2 * key-value heads, tokens, head size]


class SwapRows(NamedTuple):
    """Exchange all that two rows hold: their cached tokens, their states and their trees."""

    first: int
    second: int
    draft_model: bool = False


class CopyRow(NamedTuple):
    """Copy the first `length` tokens of a linear cache's row to an empty row."""

    source: int
    target: int
    length: int


class ClearRow(NamedTuple):
    """Zero a row of a linear cache, except for its first `kept` tokens."""

    row: int
    kept: int = 0
    draft_model: bool = False


class ClearBlocks(NamedTuple):
    """Zero blocks of a paged cache, before they are given to requests."""

    blocks: Sequence[int]


class SaveSnapshot(NamedTuple):
    """Keep a copy of a request's recurrent states, as they are after its cached tokens."""

    snapshot: int
    place: Place


class LoadSnapshot(NamedTuple):
    """Give a request the states that were saved after the same tokens."""

    snapshot: int
    place: Place


class Reset(NamedTuple):
    """Drop the call that is under way, and all that the rows hold."""


# A change to the worker's state between two calls.
Update = (
    Admit
    | WritePrefix
    | SwapRows
    | CopyRow
    | ClearRow
    | ClearBlocks
    | SaveSnapshot
    | LoadSnapshot
    | Reset
)

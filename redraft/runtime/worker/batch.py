"""All that passes between the core and a worker. It is plain data, which can be pickled."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from redraft.runtime.outputs.results import Scores, TokenLogprobs
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.shapes import Kind, Shape

# The tokens on the way from a tree's root to one of its nodes, without the root's own token.
TokenPath = tuple[int, ...]


class Place(NamedTuple):
    """Where in the KV cache one request's new tokens go."""

    row: int  # of the batch, and of a linear cache
    blocks: Sequence[int]  # the request's block table, if the cache is paged
    start: int  # how many of its tokens are cached already


class Chain(NamedTuple):
    """A run of D draft tokens from a host drafter. Tokens that only pad it to D score -inf."""

    tokens: list[int]
    scores: list[float]  # the log-probability of each prefix


class HostTree(NamedTuple):
    """A tree that the host made, to verify in place of the engine's own. Parents come first."""

    tokens: list[int]
    parents: list[int]  # -1 for the root
    masks: list[bytes]  # a bitmask of the tokens that may follow each node; empty if any may


class Batch(NamedTuple):
    """One call of the engine. Each list has an entry for each request, in the order of the rows."""

    kind: Kind
    places: Sequence[Place]
    seq_slots: Sequence[int]  # each request's index in the sampling tables
    sizes: Sequence[int]  # how many nodes its tree has, or how many tokens it is fed
    tokens: Sequence[Sequence[int]] = ()  # the tokens to feed. A decode step has none
    picks: bool = True  # False if the next token is known, as after a prompt's earlier chunks
    draft_rows: Sequence[int] = ()  # the rows for which the graph's own drafter proposes a tree
    chains: Mapping[int, Sequence[Chain]] = {}  # the host's drafts, by row
    node_scores: Sequence[Sequence[float]] = ()  # of the trees that the chains are merged into
    next_tokens: Sequence[int] = ()  # the known next tokens, if `picks` is False
    draft_model: bool = False  # whether the call is for the draft model's graph and cache
    trees: Mapping[int, HostTree] = {}  # by row. In a prefill, the last token is the only node
    targets: Sequence[int] = ()  # in a "score" call, the tokens to report log-probabilities of
    embeddings: Tensor | None = None  # [count, H], in the place of a prefill's first tokens


class Output(NamedTuple):
    """What a call gave one request."""

    cached: int  # how many more tokens its cache now holds
    finite: bool  # whether its logits were finite. If not, the fields below mean nothing
    tokens: list[int]  # the accepted draft tokens, then the model's own
    logprobs: list[TokenLogprobs] | None = None
    drafted: int = 0  # how many draft tokens were verified
    node_scores: Sequence[float] = (0.0,)  # of the tree that was drafted for the next step
    node_paths: Sequence[TokenPath] = ()  # of that tree, if the call had a HostTree for this row
    error: Exception | None = None  # what a logits processor raised


class StepResult(NamedTuple):
    """What a call gave the whole batch."""

    outputs: list[Output]
    shape: Shape  # the shape that the call was padded to
    seconds: float  # how long the device took
    scores: Scores | None = None  # only from a "score" call that has no targets
    is_typical: bool = True  # False if `seconds` includes compiling or capturing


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


class MoveRow(NamedTuple):
    """Move a request, with its first `length` cached tokens, to another row of the batch."""

    source: int
    target: int
    length: int
    draft_model: bool = False


class ClearRow(NamedTuple):
    """Zero a row of a linear cache, which a request has left."""

    row: int
    draft_model: bool = False


class ClearBlock(NamedTuple):
    """Zero a block of a paged cache, before it is given to a request."""

    block: int


class Reset(NamedTuple):
    """Drop the call that is under way, and all that the rows hold."""


# A change to the worker's state between two calls.
Update = Admit | WritePrefix | MoveRow | ClearRow | ClearBlock | Reset

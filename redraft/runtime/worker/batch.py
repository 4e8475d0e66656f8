"""All that passes between the core and a worker. It is plain data, which can be pickled."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from redraft.runtime.outputs.results import Scores, TokenLogprobs
from redraft.runtime.params import SamplingParams
from redraft.runtime.worker.shapes import Kind, Shape

TokenPath = tuple[int, ...]  # the tokens on the way from the root to a node, less the root's


class Place(NamedTuple):
    """Where one request's nodes go."""

    row: int
    blocks: Sequence[int]
    start: int  # the tokens that are cached before them


class Chain(NamedTuple):
    """D draft tokens in a row. Those that only fill it up score -inf."""

    tokens: list[int]
    scores: list[float]  # the log-probability of each prefix


class HostTree(NamedTuple):
    """A row's nodes, parents first, in place of those that the engine drafted."""

    tokens: list[int]
    parents: list[int]  # -1 for the root
    masks: list[bytes]  # of the tokens that may follow each node; none if any may


class Batch(NamedTuple):
    """One call of the engine. Each list has an entry for each request, in the order of the rows."""

    kind: Kind
    places: Sequence[Place]
    seq_slots: Sequence[int]  # its index in the tables of sampling settings
    sizes: Sequence[int]  # its tree's nodes, or its fed tokens
    tokens: Sequence[Sequence[int]] = ()  # to feed, except in a decode step
    picks: bool = True  # False if the next token is known, as after a prompt's earlier chunks
    draft_rows: Sequence[int] = ()  # that the graph's own drafter proposes for
    chains: Mapping[int, Sequence[Chain]] = {}  # by row
    node_scores: Sequence[Sequence[float]] = ()  # of the trees that the chains are merged into
    next_tokens: Sequence[int] = ()  # the known tokens, where it does not pick
    draft_model: bool = False  # it is for the draft model's graph and cache
    trees: Mapping[int, HostTree] = {}  # by row. In a prefill, the last token is the only node
    targets: Sequence[int] = ()  # in a "score" call, the tokens to report log-probabilities of
    embeddings: Tensor | None = None  # [count, H], in the place of a prefill's first tokens


class Output(NamedTuple):
    """What a call gave one request."""

    cached: int  # how many more tokens its cache holds
    finite: bool  # if its logits are not, nothing below means anything
    tokens: list[int]  # the accepted draft tokens, then the model's own
    logprobs: list[TokenLogprobs] | None = None
    drafted: int = 0  # how many draft tokens were verified
    node_scores: Sequence[float] = (0.0,)  # of the tree that awaits the next step
    node_paths: Sequence[TokenPath] = ()  # of that tree, if this row's came from the host
    error: Exception | None = None  # of a logits processor


class StepResult(NamedTuple):
    outputs: list[Output]
    shape: Shape  # that the call was padded to
    seconds: float  # that the device took
    scores: Scores | None = None  # of a "score" call that has no targets
    is_typical: bool = True  # False if `seconds` includes compiling or capturing


class Admit(NamedTuple):
    """A request takes a sequence slot. From then on the worker follows the tokens it picks."""

    seq_slot: int
    params: SamplingParams
    seed: int
    tokens: Sequence[int]  # the prompt, and after a preemption the answer so far
    prompt_length: int
    max_tokens: int
    virtual_tokens: int = 0  # the first of `tokens`, which only hold places


class WritePrefix(NamedTuple):
    place: Place
    layers: Tensor  # [L, 2 * key-value heads, tokens, head size]


class MoveRow(NamedTuple):
    source: int
    target: int
    length: int
    draft_model: bool = False


class ClearRow(NamedTuple):
    row: int
    draft_model: bool = False


class ClearBlock(NamedTuple):
    block: int


class Reset(NamedTuple):
    """Drop the call that is under way, and all that the rows hold."""


Update = Admit | WritePrefix | MoveRow | ClearRow | ClearBlock | Reset

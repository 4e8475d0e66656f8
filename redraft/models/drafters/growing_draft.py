"""Drafting one depth at a time, for a head whose nodes attend to its cache and to their ancestors.

EAGLE-3 and MTP draft in this way. Slot t of such a head's cache comes from the model's state at
position t, and from the token at t + 1.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.models.drafters.candidates import Candidates
from redraft.models.drafters.draft_head import MaskedKeysValues, bias_of
from redraft.models.drafters.graph_drafter import Past
from redraft.models.drafters.pooled_search import Children, best_children, pooled_search
from redraft.models.indexing import take


class DraftCache:
    """What the live nodes of R requests attend to: the head's caches, and the drafted nodes."""

    def __init__(self, past: Past) -> None:
        self._cached = past.keys_values
        self._cache_bias = bias_of(past.visible)[:, None]
        # For each layer, the keys and values of the nodes that were drafted at each depth.
        self._drafted: defaultdict[int, list[Tensor]] = defaultdict(list)
        # Which of those nodes each live node attends to, [R, W, drafted nodes].
        self._ancestor_bias: Tensor | None = None

    def descend(self, parents: Tensor) -> None:
        """Let each new live node see its ancestors and itself. `parents` is [R, W]."""
        beam = torch.arange(parents.shape[1], device=parents.device)
        self_bias = bias_of(beam[:, None] == beam).expand(parents.shape[0], -1, -1)
        inherited = [] if self._ancestor_bias is None else [take(self._ancestor_bias, parents)]
        self._ancestor_bias = torch.cat([*inherited, self_bias], dim=2)

    def add(self, layer: int, keys_values: Tensor) -> None:
        """Keep the live nodes' keys and values, [R, 2 * key-value heads, W, head size]."""
        self._drafted[layer].append(keys_values)

    def parts(self, layer: int) -> list[MaskedKeysValues]:
        parts = [MaskedKeysValues(self._cached[layer], self._cache_bias)]
        if self._ancestor_bias is not None:
            drafted = torch.cat(self._drafted[layer], dim=2)
            parts.append(MaskedKeysValues(drafted, self._ancestor_bias))
        return parts


class LiveNodes(NamedTuple):
    """The T nodes of one depth, in each of R requests: first the root, and then W nodes."""

    tokens: Tensor  # [R, T]
    positions: Tensor  # [R, T]
    states: Tensor  # [R * T, H], from their parents
    are_roots: bool  # then their keys and values are in the head's cache already


class Prediction(NamedTuple):
    states: Tensor  # [R * T, H], for the nodes' children
    logits: Tensor  # [R * T, U]


def grow_draft(
    predict: Callable[[LiveNodes, DraftCache], Prediction],
    state: Tensor,  # [R, 1, H]
    root: Tensor,  # [R]
    vocabulary: Tensor,  # [U]
    noise: Tensor,  # [R, D, U]
    beams: int,
    past: Past,
) -> Candidates:
    """Search for the likeliest paths, with one call of `predict` for each depth."""
    cache = DraftCache(past)

    def expand(depth: int, tokens: Tensor, parents: Tensor | None) -> Children:
        nonlocal state
        if parents is not None:
            state = take(state, parents)
            cache.descend(parents)
        # A token is paired with the state at the position before its own.
        positions = (past.root_position + (depth - 1)).expand_as(tokens)
        nodes = LiveNodes(tokens, positions, state.flatten(0, 1), are_roots=parents is None)
        prediction = predict(nodes, cache)
        state = prediction.states.view(state.shape)
        logits = prediction.logits.view(*tokens.shape, noise.shape[2])
        return best_children(logits + noise[:, depth : depth + 1], vocabulary, beams)

    return pooled_search(expand, root, beams, draft_len=noise.shape[1])

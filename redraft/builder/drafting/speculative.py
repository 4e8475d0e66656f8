"""What the builder tells a kind of drafter, and what that drafter adds to the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.hub import Source
from redraft.errors import OptionError
from redraft.format.recipe import MAX_BEAMS, Recipe
from redraft.models.drafters.graph_drafter import GraphDrafterConfig
from redraft.progress import Reporter


class TreeShape(NamedTuple):
    beams: int  # W
    draft_len: int  # D
    max_nodes: int  # M


@dataclass(frozen=True)
class BuildContext:
    recipe: Recipe
    checkpoint: Checkpoint
    source: Source | None  # the drafter's own folder
    default_tree: TreeShape  # for a GPU or for a CPU
    max_seq_len: int  # a default one may yet be shortened, for the drafter or for lack of memory
    for_gpu: bool
    reporter: Reporter

    def tree(self, default_draft_len: int | None = None, most_beams: int = MAX_BEAMS) -> TreeShape:
        """The tree that the recipe asks for, with defaults where it is silent.

        A drafter with a small vocabulary passes that size as `most_beams`.
        """
        recipe = self.recipe
        beams = recipe.beams or min(self.default_tree.beams, most_beams)
        draft_len = recipe.draft_len or default_draft_len or self.default_tree.draft_len
        most_nodes = 1 + beams * draft_len  # if no two beams share a prefix
        if beams > most_beams:
            raise OptionError(
                f"--beams is {beams}, but the drafter knows {most_beams} tokens. Lower it."
            )
        if recipe.max_nodes == 1:
            raise OptionError("--max-nodes 1 leaves no room for a guess. Use --drafter none.")
        if recipe.max_nodes is not None and recipe.max_nodes > most_nodes:
            raise OptionError(
                f"--max-nodes is {recipe.max_nodes}, but {beams} beams of {draft_len} tokens give "
                f"at most {most_nodes} nodes. Lower it, or raise --beams or --draft-len."
            )
        default_nodes = max(self.default_tree.max_nodes, draft_len + 1)  # room for one whole beam
        return TreeShape(beams, draft_len, recipe.max_nodes or min(default_nodes, most_nodes))


def _no_weights() -> Mapping[str, Tensor]:
    return {}


def _nothing_skippable() -> tuple[str, ...]:
    return ()


@dataclass(frozen=True)
class SpeculativeConfig:
    """The two callables are slow, so the builder calls them only once the options are checked."""

    tree: TreeShape
    chains: int  # how many chains of draft tokens the host may add to a tree
    graph_drafter: GraphDrafterConfig | None = None
    load_weights: Callable[[], Mapping[str, Tensor]] = _no_weights  # the graph drafter's
    find_skippable: Callable[[], tuple[str, ...]] = _nothing_skippable  # sublayers, for `self`
    draft_model: Checkpoint | None = None  # which gets a graph of its own
    max_seq_len: int | None = None  # if the drafter has a limit, which a default does not pass
    likely_tokens: int = 0  # that the host recycles from each node's logits

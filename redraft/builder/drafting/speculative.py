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
    usual: TreeShape  # for this kind of machine
    max_seq_len: int
    for_gpu: bool
    reporter: Reporter

    def tree(self, draft_len: int | None = None, most_beams: int = MAX_BEAMS) -> TreeShape:
        """The recipe's shape, with the usual one, or else `draft_len`, where it is silent."""
        recipe = self.recipe
        beams = recipe.beams or min(self.usual.beams, most_beams)
        draft_len = recipe.draft_len or draft_len or self.usual.draft_len
        full = 1 + beams * draft_len
        if beams > most_beams:
            raise OptionError(
                f"--beams is {beams}, but the drafter knows {most_beams} tokens. Lower it."
            )
        if recipe.max_nodes == 1:
            raise OptionError("--max-nodes 1 leaves no room for a guess. Use --drafter none.")
        if recipe.max_nodes is not None and recipe.max_nodes > full:
            raise OptionError(
                f"--max-nodes is {recipe.max_nodes}, but {beams} beams of {draft_len} tokens give "
                f"at most {full} nodes. Lower it, or raise --beams or --draft-len."
            )
        usual = max(self.usual.max_nodes, draft_len + 1)
        return TreeShape(beams, draft_len, recipe.max_nodes or min(usual, full))


@dataclass(frozen=True)
class SpeculativeConfig:
    tree: TreeShape
    chains: int  # how many the host may supply
    graph_drafter: GraphDrafterConfig | None = None
    weights: Callable[[], Mapping[str, Tensor]] = dict  # its weights
    skippable: Callable[[], tuple[str, ...]] = tuple  # finds the sublayers that a call can skip
    draft_model: Checkpoint | None = None  # which gets a graph of its own

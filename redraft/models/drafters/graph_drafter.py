"""What the step asks of a drafter that runs inside its graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from redraft.models.decoder import DecoderInputs
from redraft.models.drafters.candidates import Candidates
from redraft.models.spec import CacheSpec, Spec
from redraft.plugins.context import Context


class Observed(NamedTuple):
    """What the model made of this step's B * N nodes."""

    nodes: DecoderInputs
    hidden: Tensor  # [B * N, H], after the final norm
    taps: Sequence[Tensor]  # each [B * N, H]
    context: Context | None  # for attending to its own caches, if it has any
    embed: Callable[[Tensor], Tensor]  # the model's embedding
    next_tokens: Tensor | None  # [B, N], the token after each node, if it `reads_next_token`


class Past(NamedTuple):
    """For a drafter with caches: what the R rows that draft can attend to."""

    keys_values: Sequence[Tensor]  # of each cache, [R, heads, S, head size]
    visible: Tensor  # [R, S], the slots of the text before the root
    root_position: Tensor  # [R, 1]
    head: Callable[[Tensor], Tensor]  # the model's, for a drafter that has none


class GraphDrafter(nn.Module):
    config: "GraphDrafterConfig"
    vocabulary: Tensor  # [U], the tokens that it can propose

    def observe(self, seen: Observed, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """A state [B * N, S] for each node, and its caches with a slot written for each node.

        It runs in every step, whether or not a row drafts, so the caches never fall behind.
        """
        return seen.hidden, []

    def propose(
        self,
        state: Tensor,  # [R, 1, S], of the node whose pick is the root
        root: Tensor,  # [R]
        embed: Callable[[Tensor], Tensor],  # the model's embedding
        noise: Tensor,  # [R, D, U], that the model's next draws will add to their logits
        beams: int,
        past: Past | None = None,
    ) -> Candidates:
        """Paths for each of the R rows that draft: first the root alone, and last the W beams."""
        raise NotImplementedError


class GraphDrafterConfig(Spec):
    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose inputs it reads. 0 gives the embeddings, and L the last output."""
        return ()

    @property
    def caches(self) -> tuple[CacheSpec, ...]:
        return ()

    @property
    def reads_next_token(self) -> bool:
        """Whether a slot of its caches also depends on the token after that slot's."""
        return False

    def build(self) -> GraphDrafter:
        raise NotImplementedError

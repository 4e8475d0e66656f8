"""What the step asks of a drafter that runs inside its graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from redraft.models.drafters.candidates import Candidates
from redraft.models.forward_context import DecoderInputs
from redraft.models.spec import CacheSpec, Spec
from redraft.plugins.context import AttentionContext


class Observed(NamedTuple):
    """This step's T tokens, and what the model computed for them."""

    nodes: DecoderInputs
    hidden: Tensor  # [T, H], after the final norm
    taps: Sequence[Tensor]  # each [T, H], the input of a layer that the drafter reads
    context: AttentionContext | None  # for attention over caches, if the drafter has attention
    embed: Callable[[Tensor], Tensor]  # the model's embedding
    next_tokens: Tensor | None  # [T], the token after each, if it `reads_next_token`


class CacheRead(NamedTuple):
    """A cache of the model's that a drafter reads."""

    layer: int
    window: int | None  # how many of the last tokens before the root; None for all


class VisibleCache(NamedTuple):
    """A copy of K slots of one of the model's caches, for each of the R rows that draft."""

    keys: Tensor  # [R, key-value heads, K, head size]
    values: Tensor
    visible: Tensor  # [R, K], which of them the root sees


class Past(NamedTuple):
    """For a drafter that has attention: what the R rows that draft can attend to."""

    keys_values: Sequence[Tensor]  # from each cache, [R, heads, S, head size]
    visible: Tensor  # [R, S], which slots hold the text before the root
    root_position: Tensor  # [R, 1]
    lm_head: Callable[[Tensor], Tensor]  # the model's, for a drafter that has none
    model_caches: Sequence[VisibleCache] = ()  # one for each of its config's `model_caches`


class GraphDrafter(nn.Module):
    config: "GraphDrafterConfig"
    vocabulary: Tensor  # [U], the tokens that it can propose

    def observe(self, observed: Observed, caches: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Return a state for each node, [T, state size], and the caches with the nodes added.

        It runs in every step, whether or not a row drafts, so the caches never fall behind.
        """
        return observed.hidden, []

    def propose(
        self,
        state: Tensor,  # [R, 1, state size], of the node at which the model picked the root
        root: Tensor,  # [R]
        embed: Callable[[Tensor], Tensor],  # the model's embedding
        noise: Tensor,  # [R, D, U], that the model's next draws will add to their logits
        beams: int,  # W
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
    def model_caches(self) -> tuple[CacheRead, ...]:
        """The model's own caches that it attends to."""
        return ()

    @property
    def has_attention(self) -> bool:
        return bool(self.caches or self.model_caches)

    @property
    def reads_next_token(self) -> bool:
        """Whether what it caches for a token also depends on the token after that one."""
        return False

    def split(self, ranks: int) -> "GraphDrafterConfig":
        """What each of a split model's ranks runs, which by default is the whole drafter."""
        return self

    def build(self) -> GraphDrafter:
        raise NotImplementedError

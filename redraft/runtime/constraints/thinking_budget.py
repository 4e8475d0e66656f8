"""thinking_token_budget: once a thought has had its tokens, its closing marker is forced."""

import math
from dataclasses import dataclass, replace
from typing import Self

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.format.manifest import Manifest
from redraft.runtime.constraints.answer import AnswerState, set_bit
from redraft.runtime.constraints.constraint import Constraint
from redraft.runtime.params import SamplingParams, has_thinking_budget
from redraft.runtime.thinking import Phase, Thinking

_ANY_TOKENS = "start: <[*]>*"  # in llguidance's Lark. A pattern would not match special tokens


@dataclass(frozen=True, kw_only=True)
class BudgetedConstraint(Constraint):
    """A constraint that also counts the tokens of the thought, between its markers."""

    tokens_left: int
    closer_tokens: tuple[int, ...]  # those that are yet to be forced
    is_answer_free: bool  # the request has no constraint of its own

    def mask(self) -> bytes:
        size = 4 * math.ceil(self.vocab_size / 32)  # in bytes, of whole 32-bit words
        if self._is_spent:
            mask = bytearray(size)
            set_bit(mask, self.closer_tokens[0], is_allowed=True)
            return bytes(mask)
        if self._allows_anything:
            return b"\xff" * size
        return super().mask()

    def forced_token(self) -> dict[int, float]:
        return {self.closer_tokens[0]: 1.0} if self._is_spent else super().forced_token()

    @property
    def _is_spent(self) -> bool:
        is_thinking = self.thinking.phase is Phase.THINKING
        return is_thinking and self.tokens_left == 0 and bool(self.closer_tokens)

    @property
    def _allows_anything(self) -> bool:
        return self.is_answer_free and self.thinking.phase is Phase.ANSWERING

    def _after(self, token: int) -> Self | None:
        if self._allows_anything:
            return self
        if self._is_spent and token != self.closer_tokens[0]:
            return None
        state = super()._after(token)
        if state is None or self.thinking.phase is not Phase.THINKING:
            return state
        if self._is_spent:
            return replace(state, closer_tokens=self.closer_tokens[1:])
        return replace(state, tokens_left=self.tokens_left - 1)


def with_thinking_budget(
    constraint: Constraint | None,
    thinking: Thinking,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
) -> Constraint | None:
    """Add the request's budget to its constraint, or make a constraint for the budget alone.

    `thinking` is the state at the prompt's end. A budget that cannot run out adds nothing, since
    a request decodes faster with no constraint.
    """
    if not has_thinking_budget(params) or not thinking.closer:
        return constraint
    if thinking.phase is Phase.ANSWERING:
        if constraint is not None:
            return constraint
        thinking = thinking._replace(phase=Phase.UNDECIDED)  # a raw prompt may be a whole chat
    budget = params.thinking_token_budget
    assert budget is not None and tokenizer is not None
    if budget >= min(params.max_tokens or manifest.max_seq_len, manifest.max_seq_len):
        return constraint
    closer_tokens = tuple(tokenizer.encode(thinking.closer, add_special_tokens=False))
    inner = constraint or _free_answer(thinking, manifest, tokenizer)
    # A thought bans the end tokens, but its closer must be allowed even if it stops the request.
    inner = replace(inner, end_tokens=frozenset(inner.end_tokens).difference(closer_tokens))
    return BudgetedConstraint(
        **vars(inner),
        tokens_left=budget,
        closer_tokens=closer_tokens,
        is_answer_free=constraint is None,
    )


def _free_answer(thinking: Thinking, manifest: Manifest, tokenizer: Tokenizer) -> Constraint:
    """A constraint that follows the thought, and allows any answer."""
    from redraft.runtime.constraints.grammars import compile_constraint  # which loads llguidance

    grammar = compile_constraint("grammar", _ANY_TOKENS, tokenizer, manifest)
    start = AnswerState(grammar.matcher, grammar.vocabulary)
    return Constraint(
        start=start,
        answer=start,
        vocab_size=manifest.vocab_size,
        end_tokens=manifest.end_tokens,
        thinking=thinking,
    )

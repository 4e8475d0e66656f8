"""A request inside the core: its tokens so far, and its place in the batch and the cache."""

import secrets
from collections.abc import Sequence

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import GenerationError
from redraft.format.manifest import Manifest
from redraft.runtime.constraints.constraint import Constraint, dead_end
from redraft.runtime.output_processor import OutputProcessor
from redraft.runtime.outputs.results import Scores, TokenLogprobs
from redraft.runtime.request import Request
from redraft.runtime.virtual_tokens import PLACEHOLDER
from redraft.runtime.worker.batch import Admit, Output

_SEED_STRIDE = 0xD1B54A32D192ED03  # odd and large, so that a sample's seed is no neighbour's


class RequestState:
    """Only the thread that steps the core may touch it. Clients read its `stream`."""

    def __init__(self, request: Request, manifest: Manifest, tokenizer: Tokenizer | None) -> None:
        self.params = request.params
        self.virtual = request.virtual
        self.salt = request.salt
        self.scored = request.scored
        self.uses_ngrams = request.uses_ngrams
        self.seed = _seed_of(request)
        self.prompt_length = request.prompt_length

        # The prompt, and then all that is generated.
        self.tokens = [*[PLACEHOLDER] * request.virtual.length, *request.prompt]
        self.constraint = request.constraint  # its state after `tokens`
        self.tree_size = request.params.tree_size
        self.has_host_tree = bool(request.constraint or request.params.logits_processors)

        # The scheduler and its cache's manager write these.
        self.seq_slot = -1
        self.cached = 0  # how many of `tokens` the cache holds
        self.shareable = 0  # how many of those a later request may reuse
        self.blocks: list[int] = []

        self.output_processor = OutputProcessor(request, self.tokens, manifest, tokenizer)
        self.stream = self.output_processor.stream
        if request.params.prompt_logprobs is not None:
            self.add_prompt_logprobs([])  # a prompt of one token has them all already

    @property
    def needs_every_logit(self) -> bool:
        """Whether its prompt is yet to be scored, so that no cached prefix can be reused."""
        return self.scored or self.output_processor.awaits_prompt_logprobs

    @property
    def prefill_end(self) -> int:
        """Where its prefill must next stop. The last token predicts none of the prompt, so a call
        that reports the prompt's log-probabilities leaves it for a plain one."""
        if self.output_processor.awaits_prompt_logprobs:
            return len(self.tokens) - 1
        return len(self.tokens)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def done(self) -> bool:
        return self.stream.done

    def admission(self) -> Admit:
        return Admit(
            seq_slot=self.seq_slot,
            params=self.params,
            seed=self.seed,
            tokens=list(self.tokens),
            prompt_length=self.prompt_length,
            max_tokens=self.output_processor.max_tokens,
            virtual_tokens=self.virtual.length,
        )

    def stop_speculating(self) -> None:
        self.tree_size = 1

    def add_scores(self, scores: Scores) -> None:
        """Take those of the chunk that follows the cached tokens."""
        is_last = self.cached + len(scores.logits) == len(self.tokens)
        self.stream.put_scores(self.cached, scores, is_last=is_last)

    def add_prompt_logprobs(self, logprobs: Sequence[TokenLogprobs]) -> None:
        """Take those that the chunk after the cached tokens predicts."""
        self.output_processor.add_prompt_logprobs(self.cached + 1, logprobs)

    def accept(self, step: Output) -> None:
        """Append a step's tokens, and pass them on to be turned into text."""
        if step.error is not None:
            problem = f"A logits processor failed ({type(step.error).__name__}: {step.error})."
            self.stream.fail(GenerationError(problem), step.error)
            return
        if self.constraint is not None:
            try:
                self.constraint = self._constraint_after(self.constraint, step.tokens)
            except GenerationError as error:
                self.stream.fail(error)
                return
        self.tokens += step.tokens
        # Only a step's last token can complete a constraint, since no node of a tree does.
        completes = self.constraint is not None and self.constraint.is_complete
        self.output_processor.add(step, completes_constraint=completes)

    def _constraint_after(self, constraint: Constraint, tokens: list[int]) -> Constraint:
        room = self.output_processor.max_tokens - self.generated
        banned = self.params.banned_token_ids or ()
        for token in tokens[:room]:
            if token in banned:  # it was picked because every allowed token is banned
                raise dead_end()
            constraint = constraint.take(token)
        return constraint


def _seed_of(request: Request) -> int:
    if request.params.seed is None:
        return secrets.randbits(64)
    if request.sample == 0:
        return request.params.seed
    return (request.params.seed + request.sample * _SEED_STRIDE) % 2**64

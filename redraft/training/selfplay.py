"""The model writes its own prompts and answers, many at a time."""

import random
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import CheckpointError
from redraft.models.decoder import Decoded, Decoder, DecoderInputs
from redraft.models.spec import CacheSpec
from redraft.models.states import StateSpec
from redraft.plugins.attention import soft_capped
from redraft.training.openings import draw_opening
from redraft.training.shards import Prompts, Shard, laid_end_to_end

_ROWS = 64
_LONG_RUN_ROWS = 192  # they fill a shard with about one answer each, and so need less padding
_CACHE_BYTES = 4_000_000_000
MOST_TAPPED_BYTES = 1_500_000_000  # in memory at once. Long prompts take far more than answers
_PROMPT_TOKENS = 56
ANSWER_TOKENS = 144
_PROMPT_TEMPERATURE = 0.9
# Sampled answers teach more, being more varied. The greedy ones are what a drafter is scored on.
_ANSWER_TEMPERATURES = (0.0, 0.7, 0.7, 0.7)
_TOP_K = 40
_MARK = "\x00prompt\x00"


@dataclass(frozen=True)
class ChatFrame:
    """The tokens that the chat template puts before and after a user's first message."""

    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatFrame":
        if not tokenizer.has_chat_template:
            return cls(
                tokenizer.encode("Question:\n"),
                tokenizer.encode("\nAnswer:", add_special_tokens=False),
            )
        parts = tokenizer.render_chat([{"role": "user", "content": _MARK}]).split(_MARK)
        if len(parts) != 2:
            raise CheckpointError(
                "The model's chat template alters or repeats a user's message, so training cannot "
                "write prompts in it. Correct the template."
            )
        return cls(*(tokenizer.encode(part, add_special_tokens=False) for part in parts))


def capacity_for(tokenizer: Tokenizer, prompts: Sequence[Sequence[int]] | None) -> int:
    """The longest conversation, in tokens."""
    if prompts:
        return max(map(len, prompts)) + ANSWER_TOKENS
    frame = ChatFrame.of(tokenizer)
    return len(frame.before) + _PROMPT_TOKENS + len(frame.after) + ANSWER_TOKENS


@dataclass
class _Conversation:
    """One row of the batch. It feeds a token a step: one that is due, or else its own last."""

    due: deque[int]
    temperature: float = _PROMPT_TEMPERATURE
    answering: bool = False
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    length: int = 0  # of what has been fed
    hidden: list[Tensor] = field(default_factory=list)  # that chose each token of the answer
    states: list[Tensor] = field(default_factory=list)  # of each token fed, while taps are kept


class Written(NamedTuple):
    shard: Shard
    prompts: Prompts
    tapped: Shard | None  # if the decoder has taps, and they fit: see redraft.training.taps


def states_of(decoded: Decoded) -> Tensor:
    """The taps and then the final hidden state, side by side, as they are stored."""
    return torch.cat([*decoded.taps, decoded.hidden], dim=1).to("cpu", torch.bfloat16)


class SelfPlay:
    def __init__(
        self,
        decoder: Decoder,
        caches: Sequence[CacheSpec | StateSpec],
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        prompts: Sequence[Sequence[int]] | None = None,  # to answer, in place of the model's own
        *,
        is_long_run: bool = False,  # of whole shards, which no time limit cuts short
    ) -> None:
        self._decoder, self._tokenizer, self._end_tokens = decoder, tokenizer, end_tokens
        self._frame, self._prompts = ChatFrame.of(tokenizer), prompts
        like = decoder.embedding.weight
        self._device = like.device
        row_bytes = sum(cache.empty(like, 1, decoder.capacity).nbytes for cache in caches)
        # A prompt is fed a token a step. With many rows, a shard would end before a long one had.
        wanted = _LONG_RUN_ROWS if is_long_run and not prompts else _ROWS
        self._rows = max(1, min(wanted, _CACHE_BYTES // row_bytes))
        self._caches = [cache.empty(like, self._rows, decoder.capacity) for cache in caches]
        self._states = {i: cache for i, cache in enumerate(caches) if isinstance(cache, StateSpec)}
        self._opening_states: list[Tensor] = []
        if not prompts:
            # Every conversation starts alike, so that part of the cache is filled once.
            for length, token in enumerate(self._frame.before[:-1]):
                self._opening_states += states_of(self._forward([token], [length]))
            for cache in self._caches:
                cache[1:] = cache[:1]
        # A recurrent layer's state cannot be cut back, so each conversation starts from a copy.
        self._first_states = {index: self._caches[index][0].clone() for index in self._states}

    def write_shard(self, seed: int, tokens: int, go_on: Callable[[int], bool]) -> Written | None:
        """Generate `tokens` tokens of answers, or fewer if `go_on`, given the count, says no.

        The same seed gives the same shard. There is none if no answer has begun.
        """
        rng = random.Random(seed)
        generator = torch.Generator(self._device).manual_seed(seed)
        rows = [self._begin(row, rng) for row in range(self._rows)]
        finished: list[_Conversation] = []
        written, room = 0, MOST_TAPPED_BYTES * bool(self._decoder.taps)
        while written < tokens and go_on(written):
            fed = [row.due.popleft() for row in rows]
            decoded = self._forward(fed, [row.length for row in rows])
            states, hidden = states_of(decoded), decoded.hidden.to("cpu", torch.bfloat16)
            room -= states.nbytes
            for row, state in zip(rows, states, strict=True):
                row.length += 1
                row.states += [state] if room > 0 else []
            free = [i for i, row in enumerate(rows) if not row.due]
            picks = self._pick(decoded.hidden[free], [rows[i].temperature for i in free], generator)
            answering = sum(rows[i].answering for i in free)
            for i, token in zip(free, picks, strict=True):
                if not self._extend(rows[i], token, hidden[i], rng):
                    finished.append(rows[i])
                    rows[i] = self._begin(i, rng)
            written += answering
        answers = [row for row in finished + rows if row.tokens]
        return self._gather(answers, has_taps=room > 0) if answers else None

    def _gather(self, rows: Sequence[_Conversation], *, has_taps: bool) -> Written:
        hidden = (torch.stack(row.hidden) for row in rows)
        prompts = Prompts(
            torch.tensor([token for row in rows for token in row.prompt]).int(),
            torch.tensor([len(row.prompt) for row in rows]).int(),
        )
        tapped = None
        if has_taps:
            texts = [[*row.prompt[1:], *row.tokens] for row in rows]
            tapped = laid_end_to_end(texts, (torch.stack(row.states) for row in rows))
        return Written(laid_end_to_end([row.tokens for row in rows], hidden), prompts, tapped)

    def _begin(self, row: int, rng: random.Random) -> _Conversation:
        for index, state in self._first_states.items():
            self._caches[index][row] = state
        if self._prompts:
            prompt, temperature = [*rng.choice(self._prompts)], rng.choice(_ANSWER_TEMPERATURES)
            return _Conversation(deque(prompt), temperature, answering=True, prompt=prompt)
        opening = self._tokenizer.encode(draw_opening(rng), add_special_tokens=False)
        prompt = [*self._frame.before, *opening[: _PROMPT_TOKENS - 1]]
        states = [*self._opening_states]
        return _Conversation(
            deque(prompt[len(states) :]), prompt=prompt, length=len(states), states=states
        )

    def _extend(self, row: _Conversation, token: int, hidden: Tensor, rng: random.Random) -> bool:
        """Add the model's pick to the prompt or the answer. Return whether the row goes on."""
        ended = token in self._end_tokens
        if row.answering:
            row.tokens.append(token)
            row.hidden.append(hidden.clone())  # or it would keep the whole batch's
            row.due.append(token)
            return not ended and len(row.tokens) < ANSWER_TOKENS
        if ended or row.length >= len(self._frame.before) + _PROMPT_TOKENS:
            row.due.extend(self._frame.after or [token])
            row.answering, row.temperature = True, rng.choice(_ANSWER_TEMPERATURES)
        else:
            row.due.append(token)
        row.prompt.extend(row.due)
        return True

    @torch.no_grad()
    def _forward(self, tokens: list[int], lengths: list[int]) -> Decoded:
        device, rows = self._device, len(tokens)
        inputs = DecoderInputs(
            torch.tensor(tokens, device=device)[:, None],
            torch.zeros(rows, 1, dtype=torch.long, device=device),
            torch.ones(rows, 1, 1, dtype=torch.bool, device=device),
            torch.tensor(lengths, device=device),
            torch.arange(max(lengths) + 1, device=device),
        )
        caches = [cache[:rows] for cache in self._caches]
        decoded, root = self._decoder(inputs, caches), (inputs.depths, inputs.depths[:, 0] + 1)
        for index, spec in self._states.items():
            spec.keep(caches[index][None], decoded.caches[index][None], *root)
        return decoded

    def _pick(self, hidden: Tensor, temperatures: list[float], rng: torch.Generator) -> list[int]:
        logits = self._decoder.logits(hidden)
        tokens = logits.topk(min(_TOP_K, logits.shape[-1])).indices
        # In bf16 the leading logits often tie, so they are worked out again in fp32.
        head = (self._decoder.head or self._decoder.embedding).get_parameter("weight")
        top = (head[tokens].float() @ hidden.float()[:, :, None])[:, :, 0]
        top = soft_capped(top, self._decoder.soft_cap)
        gumbel = -torch.empty_like(top).exponential_(generator=rng).log()
        choice = (top + top.new_tensor(temperatures)[:, None] * gumbel).argmax(-1, keepdim=True)
        return tokens.gather(1, choice)[:, 0].tolist()

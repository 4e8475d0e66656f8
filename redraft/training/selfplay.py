"""The model writes its own prompts and answers, many at a time."""

import random
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from redraft.models.decoder import Decoder
from redraft.plugins.attention import LayerCache
from redraft.tokenizer import Tokenizer
from redraft.training.openings import draw_opening
from redraft.training.shards import Shard

_ROWS = 64
_PROMPT_TOKENS = 56
_ANSWER_TOKENS = 144
_PROMPT_TEMPERATURE = 0.9
_ANSWER_TEMPERATURES = (0.0, 0.0, 0.7)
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
        before, after = tokenizer.render_chat([{"role": "user", "content": _MARK}]).split(_MARK)
        return cls(*(tokenizer.encode(part, add_special_tokens=False) for part in (before, after)))

    @property
    def capacity(self) -> int:
        return len(self.before) + _PROMPT_TOKENS + len(self.after) + _ANSWER_TOKENS


@dataclass
class _Conversation:
    """One row of the batch. It feeds a token a step: one that is due, or else its own last."""

    due: deque[int]
    length: int
    temperature: float = _PROMPT_TEMPERATURE
    answering: bool = False
    tokens: list[int] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)


class SelfPlay:
    def __init__(self, decoder: Decoder, tokenizer: Tokenizer, end_tokens: Collection[int]) -> None:
        self._decoder, self._tokenizer, self._end_tokens = decoder, tokenizer, end_tokens
        self._frame = ChatFrame.of(tokenizer)
        config, like = decoder.config, decoder.rotary_cos
        shape = (config.layers, 2, _ROWS, config.kv_heads, self._frame.capacity, config.head_size)
        self._cache = like.new_zeros(shape)
        # Every conversation starts alike, so that part of the cache is filled once.
        for length, token in enumerate(self._frame.before[:-1]):
            self._forward([token], [length])
        self._cache[:, :, 1:] = self._cache[:, :, :1]

    def write_shard(self, seed: int, tokens: int, advance: Callable[[int], None]) -> Shard:
        """Generate at least `tokens` tokens of answers. The same seed gives the same shard."""
        rng = random.Random(seed)
        generator = torch.Generator(self._cache.device).manual_seed(seed)
        rows = [self._begin(rng) for _ in range(_ROWS)]
        finished: list[_Conversation] = []
        written = 0
        while written < tokens:
            hidden = self._forward(
                [row.due.popleft() for row in rows], [row.length for row in rows]
            )
            for row in rows:
                row.length += 1
            free = [i for i, row in enumerate(rows) if not row.due]
            picks = self._pick(hidden[free], [rows[i].temperature for i in free], generator)
            states = hidden.to("cpu", torch.bfloat16)
            answering = sum(rows[i].answering for i in free)
            for i, token in zip(free, picks, strict=True):
                if not self._extend(rows[i], token, states[i], rng):
                    finished.append(rows[i])
                    rows[i] = self._begin(rng)
            advance(min(answering, tokens - written))
            written += answering
        answers = [row for row in finished + rows if row.tokens]
        return Shard(
            tokens=torch.tensor([token for row in answers for token in row.tokens]).int(),
            hidden=torch.stack([state for row in answers for state in row.hidden]),
            answer=torch.tensor([i for i, row in enumerate(answers) for _ in row.tokens]).int(),
        )

    def _begin(self, rng: random.Random) -> _Conversation:
        opening = self._tokenizer.encode(draw_opening(rng), add_special_tokens=False)
        due = [self._frame.before[-1], *opening[: _PROMPT_TOKENS - 1]]
        return _Conversation(deque(due), len(self._frame.before) - 1)

    def _extend(self, row: _Conversation, token: int, hidden: Tensor, rng: random.Random) -> bool:
        """Add the model's pick to the prompt or the answer. Return whether the row goes on."""
        ended = token in self._end_tokens
        if row.answering:
            row.tokens.append(token)
            row.hidden.append(hidden)
            row.due.append(token)
            return not ended and len(row.tokens) < _ANSWER_TOKENS
        if ended or row.length >= len(self._frame.before) + _PROMPT_TOKENS:
            row.due.extend(self._frame.after or [token])
            row.answering, row.temperature = True, rng.choice(_ANSWER_TEMPERATURES)
        else:
            row.due.append(token)
        return True

    @torch.no_grad()
    def _forward(self, tokens: list[int], lengths: list[int]) -> Tensor:
        device, rows = self._cache.device, len(tokens)
        hidden, _ = self._decoder(
            torch.tensor(tokens, device=device)[:, None],
            torch.zeros(rows, 1, dtype=torch.long, device=device),
            torch.ones(rows, 1, 1, dtype=torch.bool, device=device),
            torch.tensor(lengths, device=device),
            torch.arange(max(lengths) + 1, device=device),
            [LayerCache(*layer[:, :rows]) for layer in self._cache],
        )
        return hidden

    def _pick(self, hidden: Tensor, temperatures: list[float], rng: torch.Generator) -> list[int]:
        logits = self._decoder.logits(hidden)
        top, tokens = logits.topk(min(_TOP_K, logits.shape[-1]))
        gumbel = -torch.empty_like(top).exponential_(generator=rng).log()
        choice = (top + top.new_tensor(temperatures)[:, None] * gumbel).argmax(-1, keepdim=True)
        return tokens.gather(1, choice)[:, 0].tolist()

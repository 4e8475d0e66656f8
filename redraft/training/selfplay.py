"""The model writes its own prompts and answers, many at a time.

This loop calls the decoder, and not an engine, because a shard needs the hidden states that chose
each token. An engine does not return those as it decodes, so it would need a build and then a
second pass over every text. With SmolLM2-135M at a batch of 64, on one CPU core, this loop wrote
146 tokens a second. An engine wrote 152, which the second pass brought down to 98.
"""

import random
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import CheckpointError
from redraft.models.decoder import Decoded, Decoder
from redraft.models.forward_context import DecoderInputs
from redraft.models.spec import CacheSpec
from redraft.models.states import StateSpec
from redraft.plugins.context import Packing
from redraft.plugins.ops.attention import soft_capped
from redraft.training.openings import draw_opening
from redraft.training.shards import Prompts, Shard, laid_end_to_end

_ROWS = 64
_LONG_RUN_ROWS = 192  # Each row then writes about one answer of a shard, so there is less padding.
_CACHE_BYTES = 4_000_000_000
# The most taps in memory at once. Long prompts take far more room than their answers.
MOST_TAPPED_BYTES = 1_500_000_000
_PROMPT_TOKENS = 56
ANSWER_TOKENS = 144
_PROMPT_TEMPERATURE = 0.9
# Sampled answers teach more, being more varied. The greedy ones are what a drafter is scored on.
_ANSWER_TEMPERATURES = (0.0, 0.7, 0.7, 0.7)
_TOP_K = 40
_PLACEHOLDER = "\x00prompt\x00"


@dataclass(frozen=True)
class ChatFrame:
    """The tokens that the chat template puts before and after a user's first message."""

    before: list[int]
    after: list[int]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatFrame":
        if not tokenizer.has_chat_template:
            return cls(
                before=tokenizer.encode("Question:\n"),
                after=tokenizer.encode("\nAnswer:", add_special_tokens=False),
            )
        rendered = tokenizer.render_chat([{"role": "user", "content": _PLACEHOLDER}])
        parts = rendered.split(_PLACEHOLDER)
        if len(parts) != 2:
            raise CheckpointError(
                "The model's chat template alters or repeats a user's message, so training cannot "
                "write prompts in it. Correct the template."
            )
        return cls(
            before=tokenizer.encode(parts[0], add_special_tokens=False),
            after=tokenizer.encode(parts[1], add_special_tokens=False),
        )


def longest_conversation(tokenizer: Tokenizer, prompts: Sequence[Sequence[int]] | None) -> int:
    """The most tokens that a prompt and its answer can have together."""
    if prompts:
        return max(len(prompt) for prompt in prompts) + ANSWER_TOKENS
    frame = ChatFrame.of(tokenizer)
    return len(frame.before) + _PROMPT_TOKENS + len(frame.after) + ANSWER_TOKENS


@dataclass
class _Sequence:
    """A prompt and its answer, as they are generated in one row of the batch."""

    prompt: list[int]
    pending: deque[int]  # Tokens that are known but not yet fed. The model picks when none is left.
    temperature: float
    is_answering: bool  # Until then, the model is writing the prompt.
    cached: int = 0  # how many tokens have been fed
    answer: list[int] = field(default_factory=list)
    hidden: list[Tensor] = field(default_factory=list)  # the state that chose each answer token
    tapped: list[Tensor] = field(default_factory=list)  # `states_of` each fed token, if they fit


class GeneratedShard(NamedTuple):
    shard: Shard
    prompts: Prompts
    # The prompts and answers with their taps, if the decoder has taps and they fit in memory.
    tapped: Shard | None


def states_of(decoded: Decoded) -> Tensor:
    """The taps and then the final hidden state, side by side, as they are stored."""
    return torch.cat([*decoded.taps, decoded.hidden], dim=1).to("cpu", torch.bfloat16)


class SelfPlay:
    """A batch of sequences that each advance one token a step. A row that ends starts another."""

    def __init__(
        self,
        decoder: Decoder,
        caches: Sequence[CacheSpec | StateSpec],
        tokenizer: Tokenizer,
        end_tokens: Collection[int],
        prompts: Sequence[Sequence[int]] | None = None,
        *,
        is_long_run: bool = False,
    ) -> None:
        """Without `prompts`, the model writes its own. A long run writes only whole shards."""
        self._decoder = decoder
        self._tokenizer = tokenizer
        self._end_tokens = end_tokens
        self._frame = ChatFrame.of(tokenizer)
        self._prompts = prompts
        weight = decoder.embedding.weight  # The caches take its dtype and its device.
        self._device = weight.device

        # A prompt is fed a token a step. With many rows, a shard would end before a long one had.
        wanted_rows = _LONG_RUN_ROWS if is_long_run and not prompts else _ROWS
        row_bytes = sum(spec.empty(weight, 1, decoder.capacity).nbytes for spec in caches)
        self._rows = max(1, min(wanted_rows, _CACHE_BYTES // row_bytes))
        self._caches = [spec.empty(weight, self._rows, decoder.capacity) for spec in caches]
        self._recurrent_specs = {
            layer: spec for layer, spec in enumerate(caches) if isinstance(spec, StateSpec)
        }

        self._prefix_states = [] if prompts else self._prefill_shared_prefix()
        # A recurrent layer's state cannot be cut back, so each sequence starts from a copy.
        self._initial_states = {
            layer: self._caches[layer][0].clone() for layer in self._recurrent_specs
        }

    def _prefill_shared_prefix(self) -> list[Tensor]:
        """Cache the tokens that start every prompt, in all rows, and return their states.

        The last of them is left out, so that every sequence has a token to feed.
        """
        states = []
        for position, token in enumerate(self._frame.before[:-1]):
            decoded = self._forward([token], [position])
            states.append(states_of(decoded)[0])
        for cache in self._caches:
            cache[1:] = cache[:1]
        return states

    def write_shard(
        self, seed: int, tokens: int, should_continue: Callable[[int], bool]
    ) -> GeneratedShard | None:
        """Generate about `tokens` tokens of answers. The same seed gives the same shard.

        `should_continue` is told the count before each step, and may end the shard early. The
        result is None if no answer had begun by then.
        """
        rng = random.Random(seed)
        generator = torch.Generator(self._device).manual_seed(seed)
        batch = [self._begin(row, rng) for row in range(self._rows)]
        finished: list[_Sequence] = []
        answer_tokens = 0
        room_for_taps = MOST_TAPPED_BYTES if self._decoder.taps else 0
        while answer_tokens < tokens and should_continue(answer_tokens):
            next_tokens = [sequence.pending.popleft() for sequence in batch]
            decoded = self._forward(next_tokens, [sequence.cached for sequence in batch])
            states = states_of(decoded)
            room_for_taps -= states.nbytes
            for sequence, state in zip(batch, states, strict=True):
                sequence.cached += 1
                if room_for_taps > 0:
                    sequence.tapped.append(state)

            picking_rows = [row for row, sequence in enumerate(batch) if not sequence.pending]
            temperatures = [batch[row].temperature for row in picking_rows]
            picks = self._pick(decoded.hidden[picking_rows], temperatures, generator)
            hidden = decoded.hidden.to("cpu", torch.bfloat16)
            for row, token in zip(picking_rows, picks, strict=True):
                sequence = batch[row]
                if not sequence.is_answering:
                    self._extend_prompt(sequence, token, rng)
                    continue
                sequence.answer.append(token)
                sequence.hidden.append(hidden[row].clone())  # A view would keep the whole batch.
                sequence.pending.append(token)
                answer_tokens += 1
                if token in self._end_tokens or len(sequence.answer) >= ANSWER_TOKENS:
                    finished.append(sequence)
                    batch[row] = self._begin(row, rng)

        answered = [sequence for sequence in finished + batch if sequence.answer]
        if not answered:
            return None
        return _as_shard(answered, with_taps=room_for_taps > 0)

    def _begin(self, row: int, rng: random.Random) -> _Sequence:
        """Start a sequence in `row`, from a user's prompt or from a few random opening words."""
        for layer, state in self._initial_states.items():
            self._caches[layer][row] = state
        if self._prompts:
            prompt = list(rng.choice(self._prompts))
            return _Sequence(
                prompt,
                pending=deque(prompt),
                temperature=rng.choice(_ANSWER_TEMPERATURES),
                is_answering=True,
            )
        opening = self._tokenizer.encode(draw_opening(rng), add_special_tokens=False)
        prompt = self._frame.before + opening[: _PROMPT_TOKENS - 1]
        cached = len(self._prefix_states)
        return _Sequence(
            prompt,
            pending=deque(prompt[cached:]),
            temperature=_PROMPT_TEMPERATURE,
            is_answering=False,
            cached=cached,
            tapped=list(self._prefix_states),
        )

    def _extend_prompt(self, sequence: _Sequence, token: int, rng: random.Random) -> None:
        """Add the model's pick to the prompt, or else close the prompt and turn to the answer."""
        new_tokens = [token]
        is_full = sequence.cached >= len(self._frame.before) + _PROMPT_TOKENS
        if token in self._end_tokens or is_full:
            new_tokens = self._frame.after or [token]
            sequence.is_answering = True
            sequence.temperature = rng.choice(_ANSWER_TEMPERATURES)
        sequence.prompt.extend(new_tokens)
        sequence.pending.extend(new_tokens)

    @torch.no_grad()
    def _forward(self, tokens: list[int], cache_lengths: list[int]) -> Decoded:
        """Feed one token to each of the first rows, as a tree of one node, and cache it."""
        device = self._device
        rows = len(tokens)
        inputs = DecoderInputs(
            tokens=torch.tensor(tokens, device=device),
            depths=torch.zeros(rows, dtype=torch.long, device=device),
            mask=torch.ones(rows, 1, dtype=torch.bool, device=device),
            packing=Packing.even(rows, 1, device),
            cache_lengths=torch.tensor(cache_lengths, device=device),
            context_slots=torch.arange(max(cache_lengths) + 1, device=device),
        )
        caches = [cache[:rows] for cache in self._caches]
        decoded = self._decoder(inputs, caches)

        # A recurrent layer changes its state only when it is told the accepted path: here, node 0.
        path_lengths = torch.ones(rows, dtype=torch.long, device=device)
        for layer, spec in self._recurrent_specs.items():
            spec.keep(caches[layer][None], decoded.caches[layer][None, :, :, None], path_lengths)
        return decoded

    def _pick(
        self, hidden: Tensor, temperatures: list[float], generator: torch.Generator
    ) -> list[int]:
        """Sample a token from the top k of each row, by the Gumbel-max trick."""
        logits = self._decoder.logits(hidden)
        top_tokens = logits.topk(min(_TOP_K, logits.shape[-1])).indices
        # In bf16 the leading logits often tie, so they are worked out again in fp32.
        lm_head = (self._decoder.head or self._decoder.embedding).get_parameter("weight")
        top_logits = (lm_head[top_tokens].float() @ hidden.float()[:, :, None])[:, :, 0]
        top_logits = soft_capped(top_logits, self._decoder.soft_cap)

        gumbel = -torch.empty_like(top_logits).exponential_(generator=generator).log()
        scores = top_logits + top_logits.new_tensor(temperatures)[:, None] * gumbel
        choice = scores.argmax(-1, keepdim=True)
        return top_tokens.gather(1, choice)[:, 0].tolist()


def _as_shard(sequences: Sequence[_Sequence], *, with_taps: bool) -> GeneratedShard:
    """Lay the sequences end to end, in the form in which they are stored."""
    shard = laid_end_to_end(
        [sequence.answer for sequence in sequences],
        [torch.stack(sequence.hidden) for sequence in sequences],
    )
    prompt_tokens = [token for sequence in sequences for token in sequence.prompt]
    prompt_lengths = [len(sequence.prompt) for sequence in sequences]
    prompts = Prompts(torch.tensor(prompt_tokens).int(), torch.tensor(prompt_lengths).int())
    tapped = None
    if with_taps:
        # Each state is stored with the token that follows it, so the first token is left out.
        tapped = laid_end_to_end(
            [sequence.prompt[1:] + sequence.answer for sequence in sequences],
            [torch.stack(sequence.tapped) for sequence in sequences],
        )
    return GeneratedShard(shard, prompts, tapped)

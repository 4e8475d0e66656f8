"""The requests' sampling settings, token counts and noise, in tables on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.params import SamplingParams, is_sampled
from redraft.runtime.worker.batch import Admit
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.sampling.noise import write_noise

_PENALTIES = ("repetition_penalty", "frequency_penalty", "presence_penalty")
# On a GPU a stage runs over every row if any row needs it. With these it changes nothing: so low a
# temperature and no noise are greedy decoding, and a top_p above 1 is never reached.
_GREEDY_TEMPERATURE, _NO_TOP_P = 1e-20, 2.0


@dataclass
class _Text:
    """What the worker knows of the request in one seq_slot."""

    seq_slot: int
    params: SamplingParams
    seed: int = 0
    length: int = 0  # of the prompt and the answer so far
    first_end_position: int = 0
    uncounted: list[int] = field(default_factory=list)  # new tokens, for the penalties
    answer: list[int] = field(default_factory=list)  # kept only for logits processors
    noise_end: int = 0  # the position up to which the noise is made

    def __post_init__(self) -> None:
        params = self.params
        self.is_sampled, self.has_penalty = is_sampled(params), _has_penalty(params)
        self._is_biased = bool(self.has_penalty or params.logit_bias or params.banned_token_ids)
        self.wrote_controls = self.is_controlled
        self.needs_a_stage = self.is_sampled or self.is_controlled or params.logprobs is not None

    @property
    def is_controlled(self) -> bool:
        return self._is_biased or self.length < self.first_end_position


class Settings:
    def __init__(self, manifest: Manifest, device: Device) -> None:
        self.tables = {
            spec.name: device.zeros(spec.shape({}), getattr(torch, spec.dtype))
            for spec in manifest.signature.inputs
            if spec.role == "setting"
        }
        self._end_tokens, self._device = manifest.end_tokens, device.torch_device
        seq_slots, self._ring, self._vocab_size = self.tables["noise"].shape
        self._read_ahead = 2 * manifest.draft_len + 1  # the positions whose noise a step reads
        self._texts = [_Text(seq_slot, SamplingParams()) for seq_slot in range(seq_slots)]
        for name, value in self._numbers(SamplingParams()).items():
            self.tables[name].fill_(value)

    def admit(self, request: Admit) -> None:
        """Write the settings that stay as they are while the request holds its seq_slot."""
        seq_slot, params, seed, tokens, start, max_tokens, virtual_tokens = request
        row = {name: table[seq_slot] for name, table in self.tables.items()}
        banned, first_end = params.banned_token_ids or (), start + params.min_tokens
        numbers = self._numbers(params) | {
            "first_end_position": first_end,
            "forced_position": start + max_tokens - 1 if params.force_eos else -1,
            "forced_token": next((token for token in self._end_tokens if token not in banned), 0),
        }
        for name, value in numbers.items():
            row[name].fill_(value)
        if self._texts[seq_slot].is_sampled and not is_sampled(params):
            row["noise"].zero_()
        if self._texts[seq_slot].wrote_controls:
            row["logit_bias"].zero_()
        self._texts[seq_slot] = text = _Text(seq_slot, params, seed, start, first_end)
        self.extend(seq_slot, tokens[start:])
        if not text.wrote_controls:
            return
        for name in ("token_counts", "in_prompt", "ends_text"):
            row[name].zero_()
        bias = {**(params.logit_bias or {}), **dict.fromkeys(banned, -torch.inf)}
        row["logit_bias"][self._index(list(bias))] = row["logit_bias"].new_tensor([*bias.values()])
        row["in_prompt"][self._index(tokens[virtual_tokens:start])] = True
        row["ends_text"][self._index([*self._end_tokens, *(params.stop_token_ids or ())])] = True

    def warm_up(self) -> None:
        """Compile the noise's kernel, before a request has to wait for that."""
        write_noise(torch.empty_like(self.tables["noise"][0]), self._index([0]), [(0, 0)])

    def params(self, seq_slot: int) -> SamplingParams:
        return self._texts[seq_slot].params

    def answer(self, seq_slot: int) -> Sequence[int]:
        return self._texts[seq_slot].answer

    def length(self, seq_slot: int) -> int:
        return self._texts[seq_slot].length

    def extend(self, seq_slot: int, tokens: Sequence[int]) -> None:
        text = self._texts[seq_slot]
        text.length += len(tokens)
        if text.has_penalty:
            text.uncounted += tokens
        if text.params.logits_processors:
            text.answer += tokens

    def prepare(self, seq_slots: Sequence[int]) -> dict[str, Sequence[int]]:
        """Bring the counts and the noise up to date, and name the rows that each stage needs."""
        texts = [self._texts[seq_slot] for seq_slot in seq_slots]
        if not any(text.needs_a_stage for text in texts):
            return {}
        self._count_tokens(texts)
        sampled = [text for text in texts if text.is_sampled]
        short = [text for text in sampled if text.noise_end < text.length + self._read_ahead]
        self._extend_noise(short, skipped=0)
        top_k = [0 < text.params.top_k < self._vocab_size for text in sampled]
        return {
            "control_rows": [i for i, text in enumerate(texts) if text.is_controlled],
            "sample_rows": [i for i, text in enumerate(texts) if text.is_sampled],
            "top_k_rows": [i for i, cuts in enumerate(top_k) if cuts],
            "top_p_rows": [i for i, text in enumerate(sampled) if text.params.top_p < 1],
            "logprob_rows": [i for i, text in enumerate(texts) if text.params.logprobs is not None],
        }

    def prefetch(self, seq_slots: Sequence[int]) -> None:
        """Once a step is launched, make the next one's noise. It will be a token on at least."""
        sampled = [text for seq_slot in seq_slots if (text := self._texts[seq_slot]).is_sampled]
        # After logits processors the host draws again, from the noise that this would overwrite.
        self._extend_noise([t for t in sampled if not t.params.logits_processors], skipped=1)

    def _numbers(self, params: SamplingParams) -> dict[str, float]:
        return {name: getattr(params, name) for name in (*_PENALTIES, "min_p")} | {
            "temperature": params.temperature if is_sampled(params) else _GREEDY_TEMPERATURE,
            "top_k": params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size,
            "top_p": params.top_p if params.top_p < 1 else _NO_TOP_P,
        }

    def _count_tokens(self, texts: Sequence[_Text]) -> None:
        cells = []
        for text in texts:
            cells += [text.seq_slot * self._vocab_size + token for token in text.uncounted]
            text.uncounted.clear()
        if cells:
            counts = self.tables["token_counts"].view(-1)
            counts.index_add_(0, self._index(cells), counts.new_ones(len(cells)))

    def _extend_noise(self, texts: Sequence[_Text], skipped: int) -> None:
        """Fill each ring, from `skipped` positions after the next token's."""
        draws, rows = [], []
        for text in texts:
            first = text.length + skipped
            for position in range(max(first, text.noise_end), first + self._ring):
                draws.append((text.seed, position))
                rows.append(text.seq_slot * self._ring + position % self._ring)
            text.noise_end = first + self._ring
        if draws:
            write_noise(self.tables["noise"].flatten(0, 1), self._index(rows), draws)

    def _index(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self._device, non_blocking=True)


def _has_penalty(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )

"""The requests' sampling settings, token counts and noise, in tables on the device.

Each table has a row for each running request. The index of that row is the request's `seq_slot`.
It stays the same when the request moves to another row of the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from redraft.format.manifest import Manifest
from redraft.runtime.params import SamplingParams, is_sampled
from redraft.runtime.worker.batch import Admit
from redraft.runtime.worker.device import Device
from redraft.runtime.worker.sampling.noise import write_noise

# On a GPU, a stage runs over every row if any row needs it. These values make it change nothing.
_GREEDY_TEMPERATURE = 1e-20  # so low a temperature, with no noise, is greedy decoding
_NO_TOP_P = 2.0  # no probability mass reaches a top_p above 1


@dataclass
class _SequenceState:
    """What the worker knows of one running request."""

    seq_slot: int
    params: SamplingParams
    seed: int = 0
    length: int = 0  # of the prompt and the answer so far
    first_end_position: int = 0  # min_tokens bans the end tokens before this position
    has_processors: bool = False
    uncounted_tokens: list[int] = field(default_factory=list)  # not yet in the penalties' counts
    answer: list[int] = field(default_factory=list)  # kept only for logits processors
    noise_end: int = 0  # the first position whose noise has not been made

    def __post_init__(self) -> None:
        params = self.params
        self.is_sampled = is_sampled(params)
        self.has_penalty = _has_penalty(params)
        self._is_biased = bool(self.has_penalty or params.logit_bias or params.banned_token_ids)
        self.uses_control_tables = self.needs_controls  # at the start, and perhaps not later
        self.has_logprobs = params.logprobs is not None
        self.needs_any_stage = self.is_sampled or self.needs_controls or self.has_logprobs

    @property
    def needs_controls(self) -> bool:
        """Whether the next step must apply a penalty, a bias or min_tokens."""
        return self._is_biased or self.length < self.first_end_position


class SamplingSettings:
    """The tables that the step's sampler reads, and the host's record of what they hold."""

    def __init__(self, manifest: Manifest, device: Device) -> None:
        self.tables = {
            spec.name: device.zeros(spec.shape({}), getattr(torch, spec.dtype))
            for spec in manifest.signature.inputs
            if spec.role == "setting"
        }
        self._end_tokens = manifest.end_tokens
        self._device = device.torch_device
        # Each request's noise is a ring buffer, which holds position p at p % ring size.
        max_requests, self._ring_size, self._vocab_size = self.tables["noise"].shape
        self._noise_per_step = 2 * manifest.draft_len + 1  # how many positions a step reads
        defaults = SamplingParams()
        self._sequences = [_SequenceState(seq_slot, defaults) for seq_slot in range(max_requests)]
        self._special: set[int] = set()  # the seq_slots that need more than a greedy pick
        for name, value in self._scalars(defaults).items():
            self.tables[name].fill_(value)

    def admit(self, request: Admit) -> None:
        """Give a request its row of each table, and write the settings that will not change."""
        params = request.params
        prompt_length = request.prompt_length
        row = {name: table[request.seq_slot] for name, table in self.tables.items()}
        sequence = _SequenceState(
            request.seq_slot,
            params,
            request.seed,
            length=prompt_length,
            first_end_position=prompt_length + params.min_tokens,
            has_processors=bool(params.logits_processors) or request.processors_on_first_rank,
        )
        banned = params.banned_token_ids or ()
        allowed_end_tokens = [token for token in self._end_tokens if token not in banned]
        scalars = self._scalars(params) | {
            "first_end_position": sequence.first_end_position,
            "forced_position": prompt_length + request.max_tokens - 1 if params.force_eos else -1,
            "forced_token": allowed_end_tokens[0] if allowed_end_tokens else 0,
        }
        for name, value in scalars.items():
            row[name].fill_(value)

        # A stage may run over this request as padding, so clear what the row's last request left.
        previous = self._sequences[request.seq_slot]
        if previous.is_sampled and not sequence.is_sampled:
            row["noise"].zero_()
        if previous.uses_control_tables:
            row["logit_bias"].zero_()

        self._sequences[request.seq_slot] = sequence
        self._special = {state.seq_slot for state in self._sequences if state.needs_any_stage}
        self.append_tokens(request.seq_slot, request.tokens[prompt_length:])
        if sequence.uses_control_tables:
            self._write_controls(row, request)

    def warm_up(self) -> None:
        """Compile the kernel that makes noise, before a request has to wait for that."""
        unused_ring = torch.empty_like(self.tables["noise"][0])
        write_noise(unused_ring, rows=self._indices([0]), draws=[(0, 0)])

    def params(self, seq_slot: int) -> SamplingParams:
        return self._sequences[seq_slot].params

    def has_processors(self, seq_slot: int) -> bool:
        """Whether the request has logits processors, even if only the first rank holds them."""
        return self._sequences[seq_slot].has_processors

    def answer(self, seq_slot: int) -> Sequence[int]:
        """Return the new tokens so far of a request that has logits processors."""
        return self._sequences[seq_slot].answer

    def length(self, seq_slot: int) -> int:
        """Return how many tokens the request's prompt and answer have so far."""
        return self._sequences[seq_slot].length

    def append_tokens(self, seq_slot: int, tokens: Sequence[int]) -> None:
        """Record a request's new tokens. The next `prepare` brings the tables up to date."""
        sequence = self._sequences[seq_slot]
        sequence.length += len(tokens)
        if sequence.has_penalty:
            sequence.uncounted_tokens += tokens
        if sequence.has_processors:
            sequence.answer += tokens

    def prepare(self, seq_slots: Sequence[int]) -> None:
        """Bring the token counts and the noise up to date, for requests that are about to pick."""
        if not self._special:
            return
        sequences = [self._sequences[seq_slot] for seq_slot in seq_slots]
        self._count_tokens(sequences)
        short_of_noise = [
            sequence
            for sequence in sequences
            if sequence.is_sampled and sequence.noise_end < sequence.length + self._noise_per_step
        ]
        self._fill_noise(short_of_noise, skipped=0)

    def sampler_stages(
        self, seq_slots: Sequence[int], pick_counts: Sequence[int]
    ) -> dict[str, Sequence[int]]:
        """Return the picks that need each of the sampler's stages, if each request has so many.

        Top-k and top-p are parts of sampling, so their rows count only the sampled picks.
        """
        if not self._special:
            return {}
        picks: list[_SequenceState] = []
        for seq_slot, count in zip(seq_slots, pick_counts, strict=True):
            picks += [self._sequences[seq_slot]] * count
        sampled = [sequence.params for sequence in picks if sequence.is_sampled]
        vocab_size = self._vocab_size
        return {
            "control_rows": [i for i, sequence in enumerate(picks) if sequence.needs_controls],
            "sample_rows": [i for i, sequence in enumerate(picks) if sequence.is_sampled],
            "top_k_rows": [i for i, params in enumerate(sampled) if 0 < params.top_k < vocab_size],
            "top_p_rows": [i for i, params in enumerate(sampled) if params.top_p < 1],
        }

    def request_stages(
        self, seq_slots: Sequence[int], pick_counts: Sequence[int], draft_rows: Sequence[int]
    ) -> dict[str, Sequence[int]]:
        """Return the rows that report log-probabilities, and those whose drafter needs noise."""
        if not self._special:
            return {}
        batch = [self._sequences[seq_slot] for seq_slot in seq_slots]
        reporting = [row for row, sequence in enumerate(batch) if sequence.has_logprobs]
        return {
            "logprob_rows": [row for row in reporting if pick_counts[row]],
            "noise_rows": [row for row in draft_rows if batch[row].is_sampled],
        }

    def prefetch_noise(self, seq_slots: Sequence[int]) -> None:
        """Once a step is launched, make the noise of the next, which starts at least a token on."""
        sequences = []
        for seq_slot in self._special.intersection(seq_slots):
            sequence = self._sequences[seq_slot]
            # With logits processors the host draws again, from noise that this would overwrite.
            if sequence.is_sampled and not sequence.has_processors:
                sequences.append(sequence)
        self._fill_noise(sequences, skipped=1)

    def _scalars(self, params: SamplingParams) -> dict[str, float]:
        """Return the settings that are one number for each request, by the names of the tables."""
        return {
            "repetition_penalty": params.repetition_penalty,
            "frequency_penalty": params.frequency_penalty,
            "presence_penalty": params.presence_penalty,
            "min_p": params.min_p,
            "temperature": params.temperature if is_sampled(params) else _GREEDY_TEMPERATURE,
            "top_k": params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size,
            "top_p": params.top_p if params.top_p < 1 else _NO_TOP_P,
        }

    def _write_controls(self, row: dict[str, Tensor], request: Admit) -> None:
        """Fill a request's `row` of the tables that penalties, biases and min_tokens read."""
        params = request.params
        for name in ("token_counts", "in_prompt", "ends_text"):
            row[name].zero_()
        biases = dict(params.logit_bias or {})
        for token in params.banned_token_ids or ():
            biases[token] = -torch.inf
        bias_values = row["logit_bias"].new_tensor(list(biases.values()))
        row["logit_bias"][self._indices(list(biases))] = bias_values
        prompt = request.tokens[request.virtual_tokens : request.prompt_length]
        row["in_prompt"][self._indices(prompt)] = True
        end_tokens = [*self._end_tokens, *(params.stop_token_ids or ())]
        row["ends_text"][self._indices(end_tokens)] = True

    def _count_tokens(self, sequences: Sequence[_SequenceState]) -> None:
        """Add the requests' new tokens to the counts that the penalties read."""
        cells = []
        for sequence in sequences:
            row_start = sequence.seq_slot * self._vocab_size
            cells += [row_start + token for token in sequence.uncounted_tokens]
            sequence.uncounted_tokens.clear()
        if cells:
            counts = self.tables["token_counts"].view(-1)
            counts.index_add_(0, self._indices(cells), counts.new_ones(len(cells)))

    def _fill_noise(self, sequences: Sequence[_SequenceState], skipped: int) -> None:
        """Fill each request's ring of noise, from `skipped` positions after its next token's."""
        draws = []
        rows = []
        for sequence in sequences:
            start = sequence.length + skipped
            end = start + self._ring_size
            for position in range(max(start, sequence.noise_end), end):
                draws.append((sequence.seed, position))
                rows.append(sequence.seq_slot * self._ring_size + position % self._ring_size)
            sequence.noise_end = end
        if draws:
            write_noise(self.tables["noise"].flatten(0, 1), self._indices(rows), draws)

    def _indices(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self._device, non_blocking=True)


def _has_penalty(params: SamplingParams) -> bool:
    return (
        params.repetition_penalty != 1
        or params.frequency_penalty != 0
        or params.presence_penalty != 0
    )

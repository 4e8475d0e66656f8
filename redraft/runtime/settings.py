"""The requests' sampling settings, token counts and noise, in tables on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from redraft.manifest import Manifest
from redraft.runtime.device import Device
from redraft.runtime.noise import gumbel_noise
from redraft.runtime.params import SamplingParams, is_sampled
from redraft.runtime.request import Request

_NUMBERS = (
    *("temperature", "top_p", "min_p"),
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
)


class Settings:
    def __init__(self, manifest: Manifest, device: Device) -> None:
        self.tables = {
            spec.name: device.zeros(spec.shape({}), getattr(torch, spec.dtype))
            for spec in manifest.signature.inputs
            if spec.role == "setting"
        }
        self._end_tokens, self._device = manifest.end_tokens, device.torch_device
        slots, self._ring, self._vocab_size = self.tables["noise"].shape
        # For each slot, the position up to which tokens are counted and noise is made.
        self._counted, self._noise_end = [0] * slots, [0] * slots

    def seat(self, request: Request) -> None:
        """Write the settings that stay as they are while the request holds its slot."""
        params, start = request.params, request.prompt_length
        row = {name: table[request.slot] for name, table in self.tables.items()}
        self._counted[request.slot], self._noise_end[request.slot] = start, 0
        banned = params.banned_token_ids or ()
        numbers = {name: getattr(params, name) for name in _NUMBERS} | {
            "top_k": min(params.top_k, self._vocab_size),
            "first_end_position": start + params.min_tokens,
            "forced_position": start + request.max_tokens - 1 if params.force_eos else -1,
            "forced_token": next((token for token in self._end_tokens if token not in banned), 0),
        }
        for name, value in numbers.items():
            row[name].fill_(value)
        if not _is_controlled(request):
            return
        for name in ("logit_bias", "token_counts", "in_prompt", "ends_text"):
            row[name].zero_()
        bias = {**(params.logit_bias or {}), **dict.fromkeys(banned, -torch.inf)}
        row["logit_bias"][self._index(list(bias))] = row["logit_bias"].new_tensor([*bias.values()])
        row["in_prompt"][self._index(request.tokens[:start])] = True
        row["ends_text"][self._index([*self._end_tokens, *(params.stop_token_ids or ())])] = True

    def prepare(self, requests: Sequence[Request]) -> dict[str, list[int]]:
        """Bring the counts and the noise up to date, and name the rows that each stage needs."""
        self._count_tokens([request for request in requests if _has_penalty(request.params)])
        sampled = [request for request in requests if is_sampled(request.params)]
        self._extend_noise(sampled)
        return {
            "control_rows": [i for i, r in enumerate(requests) if _is_controlled(r)],
            "sample_rows": [i for i, r in enumerate(requests) if is_sampled(r.params)],
            "top_k_rows": [
                i for i, r in enumerate(sampled) if 0 < r.params.top_k < self._vocab_size
            ],
            "top_p_rows": [i for i, r in enumerate(sampled) if r.params.top_p < 1],
            "logprob_rows": [i for i, r in enumerate(requests) if r.params.logprobs is not None],
        }

    def _count_tokens(self, requests: Sequence[Request]) -> None:
        cells = []
        for request in requests:
            new = request.tokens[self._counted[request.slot] :]
            cells += [request.slot * self._vocab_size + token for token in new]
            self._counted[request.slot] = len(request.tokens)
        if cells:
            counts = self.tables["token_counts"].view(-1)
            counts.index_add_(0, self._index(cells), counts.new_ones(len(cells)))

    def _extend_noise(self, requests: Sequence[Request]) -> None:
        draws, rows = [], []
        for request in requests:
            upcoming = len(request.tokens)
            for position in range(
                max(upcoming, self._noise_end[request.slot]), upcoming + self._ring
            ):
                draws.append((request.seed, position))
                rows.append(request.slot * self._ring + position % self._ring)
            self._noise_end[request.slot] = upcoming + self._ring
        if draws:
            noise = gumbel_noise(draws, self._vocab_size, self._device)
            self.tables["noise"].flatten(0, 1).index_copy_(0, self._index(rows), noise)

    def _index(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long).to(self._device, non_blocking=True)


def _has_penalty(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )


def _is_controlled(request: Request) -> bool:
    params = request.params
    too_short = request.generated < params.min_tokens
    return bool(too_short or params.logit_bias or params.banned_token_ids or _has_penalty(params))

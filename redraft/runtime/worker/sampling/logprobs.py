"""Log-probabilities for results: as the graph reports them, or computed from its logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.worker.buffers import Arrays


def logprobs_from_outputs(
    readback: Arrays, row: int, tokens: Sequence[int], top_k: int
) -> list[TokenLogprobs]:
    """Return what the graph reported for a row's new `tokens`, with `top_k` alternatives each."""
    token_logprobs = readback["token_logprobs"][row].tolist()
    top_tokens = readback["top_tokens"][row, :, :top_k].tolist()
    top_logprobs = readback["top_logprobs"][row, :, :top_k].tolist()
    return _entries(tokens, token_logprobs, top_tokens, top_logprobs)


def logprobs_from_logits(logits: Tensor, tokens: Sequence[int], top_k: int) -> list[TokenLogprobs]:
    """Compute the same from logits, [tokens, V]. Only the few wanted values leave the device."""
    logprobs = logits.log_softmax(-1)
    token_ids = torch.tensor(tokens, device=logits.device)
    token_logprobs = logprobs.gather(1, token_ids[:, None])[:, 0]
    top = logprobs.topk(min(top_k, logits.shape[1]))
    return _entries(tokens, token_logprobs.tolist(), top.indices.tolist(), top.values.tolist())


def _entries(
    tokens: Sequence[int],
    token_logprobs: list[float],
    top_tokens: list[list[int]],
    top_logprobs: list[list[float]],
) -> list[TokenLogprobs]:
    """Return an entry for each token. The other lists may be longer, with padding at the end."""
    entries = []
    for index, token in enumerate(tokens):
        alternatives = dict(zip(top_tokens[index], top_logprobs[index], strict=True))
        entries.append(TokenLogprobs(token, token_logprobs[index], alternatives))
    return entries

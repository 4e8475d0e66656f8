"""Log-probabilities for results: as the graph reports them, or from its logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.worker.buffers import Arrays


def reported(results: Arrays, row: int, tokens: Sequence[int], top_k: int) -> list[TokenLogprobs]:
    chosen = results["token_logprobs"][row].tolist()
    ids, top = (results[name][row, :, :top_k].tolist() for name in ("top_tokens", "top_logprobs"))
    return _entries(tokens, chosen, ids, top)


def from_logits(logits: Tensor, tokens: Sequence[int], top_k: int) -> list[TokenLogprobs]:
    """`logits` is [tokens, V]. Only the few values that are wanted leave the device."""
    logprobs = logits.log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])[:, 0]
    top, ids = logprobs.topk(min(top_k, logits.shape[1]))
    return _entries(tokens, chosen.tolist(), ids.tolist(), top.tolist())


def _entries(
    tokens: Sequence[int], chosen: list[float], ids: list[list[int]], top: list[list[float]]
) -> list[TokenLogprobs]:
    return [
        TokenLogprobs(token, chosen[i], dict(zip(ids[i], top[i], strict=True)))
        for i, token in enumerate(tokens)
    ]

"""The optimisation loop, which can stop at any batch and go on from there."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from redraft.training import hardware
from redraft.training.corpus import Corpus
from redraft.training.shards import Shard
from redraft.training.student import Student

_BATCH = 256
_LEARNING_RATE = 2e-3
_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS = 20


class Fitting:
    def __init__(self, student: Student, corpus: Corpus, epochs: int) -> None:
        self.student, self._corpus, self._epochs = student, corpus, epochs
        trained = [weight for weight in student.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in trained if w.dim() == 2], "weight_decay": _WEIGHT_DECAY},
            {"params": [w for w in trained if w.dim() == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._device_type, self._in_bf16 = trained[0].device.type, hardware.has_fast_bf16()
        self._steps = 0

    @property
    def share_done(self) -> float:
        return min(1.0, self._steps * _BATCH / (self._epochs * self._corpus.tokens))

    def batches(self) -> Iterator[tuple[Shard, Tensor]]:
        """Those that are left: the data, and the positions in it to draft from."""
        return islice(self._all_batches(), self._steps, None)

    def step(self, data: Shard, starts: Tensor, share_of_time: float) -> None:
        """The rate falls to zero as the epochs or the time run out, whichever is first."""
        self._steps += 1
        rate = min(self._steps / _WARM_UP_STEPS, 1 - max(self.share_done, share_of_time))
        for group in self._optimizer.param_groups:
            group["lr"] = _LEARNING_RATE * max(rate, 0.0)
        self._optimizer.zero_grad()
        with torch.autocast(self._device_type, torch.bfloat16, enabled=self._in_bf16):
            loss = self.student.loss(data, starts)
        loss.backward()
        self._optimizer.step()

    def state(self) -> dict[str, Any]:
        return {
            "steps": self._steps,
            "student": self.student.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
        self.student.load_state_dict(state["student"])
        self._optimizer.load_state_dict(state["optimizer"])

    def _all_batches(self) -> Iterator[tuple[Shard, Tensor]]:
        generator = torch.Generator().manual_seed(0)
        for epoch in range(self._epochs):
            for group in self._corpus.groups(seed=epoch):
                data = self._corpus.load(group)
                order = torch.randperm(len(data.tokens), generator=generator)
                yield from ((data, starts) for starts in order.split(_BATCH) if len(starts))

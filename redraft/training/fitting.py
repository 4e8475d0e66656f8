"""The optimisation loop, which can stop at any batch and go on from there."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from redraft.training import hardware
from redraft.training.shards import Shard
from redraft.training.students.student import Student

_WEIGHT_DECAY = 0.05
_WARM_UP_STEPS = 20


class Examples(Protocol):
    tokens: int

    def groups(self, seed: int) -> list[list[Path]]:
        """The shards in a seeded order, in groups that fit in memory."""

    def batches(
        self, group: Sequence[Path], generator: torch.Generator
    ) -> Iterator[tuple[Shard, Tensor]]:
        """Data, and the positions in it to draft from."""


class Fitting:
    def __init__(self, student: Student, examples: Examples, epochs: int) -> None:
        self.student, self._examples, self._epochs = student, examples, epochs
        trained = [weight for weight in student.parameters() if weight.requires_grad]
        groups = [
            {"params": [w for w in trained if w.dim() == 2], "weight_decay": _WEIGHT_DECAY},
            {"params": [w for w in trained if w.dim() == 1], "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)
        self._device_type, self._in_bf16 = trained[0].device.type, hardware.has_fast_bf16()
        # Steps and tokens are counted over the whole run, and batches within the group.
        self._done = dict.fromkeys(("steps", "tokens", "groups", "batches"), 0)

    @property
    def share_done(self) -> float:
        return min(1.0, self._done["tokens"] / (self._epochs * self._examples.tokens))

    def batches(self) -> Iterator[tuple[Shard, Tensor]]:
        """Those that are left. Each must be given to `step` before the next is taken."""
        done = self._done
        groups = (group for epoch in range(self._epochs) for group in self._examples.groups(epoch))
        for group in islice(groups, done["groups"], None):
            generator = torch.Generator().manual_seed(done["groups"])
            yield from islice(self._examples.batches(group, generator), done["batches"], None)
            done.update(groups=done["groups"] + 1, batches=0)

    def step(self, data: Shard, starts: Tensor, share_of_time: float) -> None:
        """The rate falls to zero as the epochs or the time run out, whichever is first."""
        for name, more in (("steps", 1), ("tokens", len(starts)), ("batches", 1)):
            self._done[name] += more
        rate = min(self._done["steps"] / _WARM_UP_STEPS, 1 - max(self.share_done, share_of_time))
        for group in self._optimizer.param_groups:
            group["lr"] = self.student.learning_rate * max(rate, 0.0)
        self._optimizer.zero_grad()
        with torch.autocast(self._device_type, torch.bfloat16, enabled=self._in_bf16):
            loss = self.student.loss(data, starts)
        loss.backward()
        self._optimizer.step()

    def state(self) -> dict[str, Any]:
        return {
            "done": dict(self._done),
            "student": self.student.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._done = dict(state["done"])
        self.student.load_state_dict(state["student"])
        self._optimizer.load_state_dict(state["optimizer"])

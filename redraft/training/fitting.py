"""The optimisation loop, which can stop at any batch and resume from there."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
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


class TrainingSet(Protocol):
    tokens: int  # the positions to draft from in one epoch

    def groups(self, seed: int) -> list[list[Path]]:
        """The shards in a seeded order, in groups that fit in memory."""

    def batches(
        self, group: Sequence[Path], generator: torch.Generator
    ) -> Iterator[tuple[Shard, Tensor]]:
        """Yield each batch of a group: its data, and the positions in it to draft from."""


@dataclass
class _FittingProgress:
    """What has been done so far. The journal stores these fields by name."""

    steps: int = 0
    tokens: int = 0
    groups: int = 0  # of shards, over all epochs
    batches: int = 0  # within the current group


class Fitting:
    """Trains a student with AdamW. The caller passes each of `batches` to `step`."""

    def __init__(self, student: Student, training_set: TrainingSet, epochs: int) -> None:
        self.student = student
        self._training_set = training_set
        self._epochs = epochs
        self._done = _FittingProgress()

        trainable = [weight for weight in student.parameters() if weight.requires_grad]
        matrices = [weight for weight in trainable if weight.dim() == 2]
        vectors = [weight for weight in trainable if weight.dim() == 1]
        param_groups = [
            {"params": matrices, "weight_decay": _WEIGHT_DECAY},
            {"params": vectors, "weight_decay": 0.0},
        ]
        self._optimizer = torch.optim.AdamW(param_groups, betas=(0.9, 0.95), fused=True)
        self._device_type = trainable[0].device.type
        self._in_bf16 = hardware.has_fast_bf16()

    @property
    def share_done(self) -> float:
        """The share of all the epochs' tokens that have been trained on."""
        return min(1.0, self._done.tokens / (self._epochs * self._training_set.tokens))

    def batches(self) -> Iterator[tuple[Shard, Tensor]]:
        """Yield the batches that are left. Each must go to `step` before the next is taken."""
        all_groups = (
            group for epoch in range(self._epochs) for group in self._training_set.groups(epoch)
        )
        for group in islice(all_groups, self._done.groups, None):
            generator = torch.Generator().manual_seed(self._done.groups)
            batches = self._training_set.batches(group, generator)
            yield from islice(batches, self._done.batches, None)
            self._done.groups += 1
            self._done.batches = 0

    def step(self, data: Shard, starts: Tensor, share_of_time: float) -> None:
        """Take one optimizer step. `share_of_time` is how much of the time limit has passed."""
        self._done.steps += 1
        self._done.tokens += len(starts)
        self._done.batches += 1
        learning_rate = self._learning_rate(share_of_time)
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate

        self._optimizer.zero_grad()
        with torch.autocast(self._device_type, torch.bfloat16, enabled=self._in_bf16):
            loss = self.student.loss(data, starts)
        loss.backward()
        self._optimizer.step()

    def _learning_rate(self, share_of_time: float) -> float:
        """It warms up, and then falls to zero as the epochs or the time run out."""
        warm_up = self._done.steps / _WARM_UP_STEPS
        decay = 1 - max(self.share_done, share_of_time)
        return self.student.learning_rate * max(min(warm_up, decay), 0.0)

    def state(self) -> dict[str, Any]:
        """All that `restore` needs to resume from this batch."""
        return {
            "done": asdict(self._done),
            "student": self.student.state_dict(),
            "optimizer": self._optimizer.state_dict(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._done = _FittingProgress(**state["done"])
        self.student.load_state_dict(state["student"])
        self._optimizer.load_state_dict(state["optimizer"])

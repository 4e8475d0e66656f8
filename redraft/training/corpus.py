"""The shards of one model as training examples, a few shards in memory at a time."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.training.shards import Shard, damaged_shard_error, read_shard

_HELD_OUT_EVERY = 12  # One opening in this many is held out,
_HELD_OUT_TOKENS = 24_000  # until there are this many tokens to score a drafter on.
_OPENING_TOKENS = 16
_BATCH = 256  # The positions to draft from in one optimizer step.
_GROUP_BYTES = 500_000_000


class Corpus:
    """The answers in some shards, split into a training set and a held-out set.

    Repeated answers are dropped. Answers with the same opening tokens all go to the same set, or
    the drafter could learn a held-out answer from a truncated copy of it.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        fingerprint: str,
        vocab_size: int,
        advance: Callable[[float], None] = lambda shards: None,
    ) -> None:
        self._fingerprint = fingerprint
        # For each shard, these have a flag for each answer: it is trained on, or it is held out.
        self.trained: dict[Path, Tensor] = {}
        self.held: dict[Path, Tensor] = {}
        self.token_counts = torch.zeros(vocab_size, dtype=torch.long)  # in the training set

        seen_answers: set[bytes] = set()
        held_by_opening: dict[bytes, bool] = {}
        held_out: list[Shard] = []
        for path in paths:
            shard = read_shard(path, fingerprint)
            if shard.tokens.max() >= vocab_size:
                raise damaged_shard_error(path)
            needs_more = sum(len(part.tokens) for part in held_out) < _HELD_OUT_TOKENS
            is_new = _flag_new_answers(shard, seen_answers)
            has_held_opening = _flag_held_openings(shard, held_by_opening, hold_new=needs_more)

            self.trained[path] = is_new & ~has_held_opening
            self.held[path] = is_new & has_held_opening if needs_more else torch.zeros_like(is_new)
            held_out.append(_select_answers(shard, self.held[path]))
            trained_tokens = shard.tokens[self.trained[path][shard.answer]]
            self.token_counts += trained_tokens.bincount(minlength=vocab_size)
            advance(1)
        self.held_out = _concatenate(held_out)
        self.tokens = int(self.token_counts.sum())

    def groups(self, seed: int, most_bytes: int = _GROUP_BYTES) -> list[list[Path]]:
        """The shards in a seeded order, in groups that fit in memory."""
        paths = list(self.trained)
        order = torch.randperm(len(paths), generator=torch.Generator().manual_seed(seed))
        total_bytes = sum(path.stat().st_size for path in paths)
        group_count = min(math.ceil(total_bytes / most_bytes), len(paths))
        return [[paths[index] for index in group] for group in order.tensor_split(group_count)]

    def batches(
        self, group: Sequence[Path], generator: torch.Generator
    ) -> Iterator[tuple[Shard, Tensor]]:
        """Yield the group's data with each batch of its positions, in a random order."""
        data = self.load(group)
        order = torch.randperm(len(data.tokens), generator=generator)
        for starts in order.split(_BATCH):
            if len(starts):
                yield data, starts

    def load(self, group: Sequence[Path]) -> Shard:
        """The training answers of these shards, as one shard."""
        parts = [
            _select_answers(read_shard(path, self._fingerprint), self.trained[path])
            for path in group
        ]
        return _concatenate(parts)


def answers_of(shard: Shard) -> Iterator[Tensor]:
    """Yield the tokens of each answer."""
    _, lengths = shard.answer.unique_consecutive(return_counts=True)
    yield from shard.tokens.split(lengths.tolist())


class Following(NamedTuple):
    positions: Tensor  # [R, depth]. A position past the end of the shard is replaced by 0.
    in_answer: Tensor  # [R, depth], whether the position is in the same answer as its start


def following(shard: Shard, starts: Tensor, depth: int) -> Following:
    """The `depth` positions after each of the R starts."""
    positions = starts[:, None] + torch.arange(1, depth + 1, device=starts.device)
    in_shard = positions < len(shard.tokens)
    positions = torch.where(in_shard, positions, 0)
    same_answer = shard.answer[positions] == shard.answer[starts, None]
    return Following(positions, in_shard & same_answer)


def _flag_new_answers(shard: Shard, seen: set[bytes]) -> Tensor:
    """For each answer, whether it occurs for the first time. Its digest is added to `seen`."""
    flags = []
    for tokens in answers_of(shard):
        digest = _digest(tokens)
        flags.append(digest not in seen)
        seen.add(digest)
    return torch.tensor(flags)


def _flag_held_openings(
    shard: Shard, held_by_opening: dict[bytes, bool], *, hold_new: bool
) -> Tensor:
    """For each answer, whether its opening is held out. New openings are entered in the table."""
    flags = []
    for tokens in answers_of(shard):
        opening = _digest(tokens[:_OPENING_TOKENS])
        if opening not in held_by_opening:
            number = len(held_by_opening) + 1
            held_by_opening[opening] = hold_new and number % _HELD_OUT_EVERY == 0
        flags.append(held_by_opening[opening])
    return torch.tensor(flags)


def _digest(tokens: Tensor) -> bytes:
    return hashlib.blake2b(tokens.numpy().tobytes(), digest_size=8).digest()


def _select_answers(shard: Shard, is_chosen: Tensor) -> Shard:
    """The part of a shard that holds the chosen answers. `is_chosen` has a flag for each."""
    rows = is_chosen[shard.answer]
    return Shard(shard.tokens[rows], shard.hidden[rows], shard.answer[rows])


def _concatenate(shards: Sequence[Shard]) -> Shard:
    """Join shards end to end, and number their answers anew from 0."""
    answer_numbers = []
    answers_before = 0
    for shard in shards:
        distinct, numbers = shard.answer.unique_consecutive(return_inverse=True)
        answer_numbers.append(numbers + answers_before)
        answers_before += len(distinct)
    return Shard(
        tokens=torch.cat([shard.tokens for shard in shards]).long(),
        hidden=torch.cat([shard.hidden for shard in shards]),
        answer=torch.cat(answer_numbers),
    )

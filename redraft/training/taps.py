"""Whole conversations with the model's taps, which EAGLE-3 trains on.

Taps are several times as large as a shard, and follow from its tokens. So they are kept in files
only during a run, and only while there is room. Any that are missing are computed again.
"""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.errors import BuildError
from redraft.format.paths import writing
from redraft.models.decoder import Decoder, DecoderConfig, DecoderInputs
from redraft.training import hardware
from redraft.training.corpus import Corpus, answers_of
from redraft.training.selfplay import MOST_TAPPED_BYTES, states_of
from redraft.training.shards import (
    Shard,
    laid_end_to_end,
    read_shard,
    read_with_prompts,
    write_shard,
)

_BATCH = 512  # tokens of answers, or a little more
_PIECE = 32  # tokens of one answer in a batch
_SHORT_CONTEXT = 4
_SHARE_WITH_WHOLE_CONTEXT = 0.25
_SAMPLED_SHARDS = 2
_LARGEST_TAP = 1e30  # they are not normed, and Gemma 3's exceed fp16
_BATCH_ROWS = 2048  # prompts included, which may be far longer than the answers
_MOST_BYTES = 20_000_000_000
_SHARE_OF_FREE_DISK = 0.5
_GROUP_BYTES = 200_000_000  # of shards, whose conversations are shuffled together if they fit


class Conversation(NamedTuple):
    """Row t holds the states at position t, and the token at t + 1."""

    tokens: Tensor
    states: Tensor  # [T, 4H]: three taps, and the final hidden state
    answer_length: int


def taps_for(model: DecoderConfig) -> list[int]:
    """The authors' choice, which other runtimes assume. A model of few layers repeats some."""
    layers = len(model.layers)
    return sorted(min(max(tap, 0), layers) for tap in (2, layers // 2, layers - 3))


def keep_taps(shard_path: Path, tapped: Shard, fingerprint: str) -> None:
    used = sum(path.stat().st_size for path in shard_path.parent.glob("taps-*.safetensors"))
    free = shutil.disk_usage(shard_path.parent).free
    if used + tapped.hidden.nbytes <= min(_MOST_BYTES, _SHARE_OF_FREE_DISK * (used + free)):
        write_shard(_taps_path(shard_path), tapped, fingerprint)


def discard_taps(folder: Path) -> None:
    with writing(folder, "--data-dir"):
        for path in folder.glob("taps-*.safetensors"):
            path.unlink()


def _taps_path(shard_path: Path) -> Path:
    return shard_path.with_name(shard_path.name.replace("shard", "taps"))


def packed(conversations: Sequence[Conversation]) -> tuple[Shard, Tensor]:
    """End to end, with the positions whose token belongs to an answer."""
    texts, states, lengths = zip(*conversations, strict=True)
    data = laid_end_to_end([text.tolist() for text in texts], states)
    ends = data.answer.bincount().cumsum(0).tolist()
    return data, torch.cat([torch.arange(e - n, e) for e, n in zip(ends, lengths, strict=True)])


class Piece(NamedTuple):
    """Some rows of a conversation. Those before `starts` are context, and those after, labels."""

    tokens: Tensor
    states: Tensor
    starts: range


def pieces_of(each: Conversation, depth: int, generator: torch.Generator) -> Iterator[Piece]:
    """A batch of a few whole answers has too few topics to learn well from, so they are cut up.

    Context costs time, so only some pieces keep all of theirs.
    """
    length, shift = len(each.tokens), int(torch.randint(_PIECE, (), generator=generator))
    answer = length - each.answer_length
    shift *= each.answer_length > _PIECE  # a short answer stays whole
    for cut in range(answer - shift, length, _PIECE):
        start, end = max(cut, answer), min(cut + _PIECE, length)
        is_whole = torch.rand((), generator=generator) < _SHARE_WITH_WHOLE_CONTEXT
        first = 0 if is_whole else max(0, start - _SHORT_CONTEXT)
        rows = slice(first, end + depth)
        yield Piece(each.tokens[rows], each.states[rows], range(start - first, end - first))


def batches_of(pieces: list[Piece], generator: torch.Generator) -> Iterator[tuple[Shard, Tensor]]:
    order = torch.randperm(len(pieces), generator=generator).tolist()
    batch, starts, rows = [], [], 0
    for index in order:
        batch.append(piece := pieces[index])
        starts += [rows + start for start in piece.starts]
        rows += len(piece.tokens)
        if len(starts) >= _BATCH or rows >= _BATCH_ROWS or index == order[-1]:
            data = laid_end_to_end([p.tokens.tolist() for p in batch], [p.states for p in batch])
            yield data, torch.tensor(starts)[torch.randperm(len(starts), generator=generator)]
            batch, starts, rows = [], [], 0


def _in_pools(conversations: Iterable[Conversation]) -> Iterator[list[Conversation]]:
    pool, size = [], 0
    for conversation in conversations:
        pool.append(conversation)
        if (size := size + conversation.states.nbytes) >= MOST_TAPPED_BYTES:
            yield pool
            pool, size = [], 0
    if pool:
        yield pool


class TappedCorpus:
    """A corpus's answers, each after its prompt. Those of an older shard come after `opening`."""

    def __init__(
        self, corpus: Corpus, checkpoint: Checkpoint, opening: Sequence[int], depth: int
    ) -> None:
        self._corpus, self._checkpoint, self._opening = corpus, checkpoint, torch.tensor(opening)
        self.tokens, self._depth = corpus.tokens, depth

    def groups(self, seed: int) -> list[list[Path]]:
        return self._corpus.groups(seed, _GROUP_BYTES)

    def batches(
        self, group: Sequence[Path], generator: torch.Generator
    ) -> Iterator[tuple[Shard, Tensor]]:
        for pool in self.pools(group):
            pieces = [piece for each in pool for piece in pieces_of(each, self._depth, generator)]
            yield from batches_of(pieces, generator)

    def pools(self, paths: Iterable[Path]) -> Iterator[list[Conversation]]:
        """The conversations to train on, as many at a time as fit in memory."""
        return _in_pools(
            c for path in paths for c in self._chosen(path, self._corpus.trained[path])
        )

    def sample(self, tokens: int) -> Shard:
        """At most that many of the answers' rows."""
        paths = [*self._corpus.trained][:_SAMPLED_SHARDS]  # the first answer is always trained on
        data, answering = packed(next(self.pools(paths)))
        return Shard(*(part[answering[:tokens]] for part in data))

    def held_out(self) -> list[Conversation]:
        held = self._corpus.held.items()
        return next(_in_pools(c for path, flags in held for c in self._chosen(path, flags)))

    def _chosen(self, path: Path, flags: Tensor) -> Iterator[Conversation]:
        if not flags.any():
            return
        shard, prompts = read_with_prompts(path, self._checkpoint.fingerprint)
        answers = [*answers_of(shard)]
        before = [self._opening] * len(answers)
        if prompts is not None:
            before = [*prompts.prompt_tokens.split(prompts.prompt_lengths.tolist())]
        texts = [torch.cat(parts).int() for parts in zip(before, answers, strict=True)]
        fits = sum(map(len, texts)) * 4 * shard.hidden[0].nbytes < MOST_TAPPED_BYTES
        kept = self._kept(path, texts) if fits else None
        for index in flags.nonzero()[:, 0].tolist():
            states = kept[index].clone() if kept else self._compute(texts[index][:-1])
            yield Conversation(texts[index][1:], states, len(answers[index]))

    def _kept(self, path: Path, texts: list[Tensor]) -> Sequence[Tensor]:
        shifted, fingerprint, tapped = [t[1:] for t in texts], self._checkpoint.fingerprint, None
        with suppress(BuildError):  # the file is absent or damaged
            tapped = read_shard(_taps_path(path), fingerprint, _LARGEST_TAP)
        if tapped is None or not torch.equal(tapped.tokens, torch.cat(shifted)):
            states = (self._compute(text[:-1]) for text in texts)
            tapped = laid_end_to_end([text.tolist() for text in shifted], states)
            keep_taps(path, tapped, fingerprint)
        return tapped.hidden.split([*map(len, shifted)])

    @cached_property
    def _decoder(self) -> Decoder:
        where = hardware.model_dtype(), hardware.training_device()
        decoder = self._checkpoint.load_decoder(self._checkpoint.config.max_positions, *where)
        decoder.taps = taps_for(self._checkpoint.config.decoder)
        return decoder

    @torch.no_grad()
    def _compute(self, tokens: Tensor) -> Tensor:
        like, specs = self._decoder.embedding.weight, self._checkpoint.config.decoder.caches
        room = 1 << len(tokens).bit_length()  # on a GPU, each size of cache compiles a kernel
        caches = [c.empty(like, 1, room) for c in specs]
        return states_of(self._decoder(DecoderInputs.of_text(tokens.to(like.device)), caches))

"""Whole conversations with the model's taps, which EAGLE-3 trains on.

Taps are several times as large as a shard, and follow from its tokens. So they are kept in files
only during a run, and only while there is room. Any that are missing are computed again.
"""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.errors import BuildError
from redraft.format.paths import writing
from redraft.models.decoder import Decoder, DecoderConfig
from redraft.models.forward_context import DecoderInputs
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

_BATCH_ANSWER_TOKENS = 512  # a batch has this many, or a little more
_BATCH_ROWS = 2048  # prompts included, which may be far longer than the answers
_PIECE_TOKENS = 32  # of one answer in a batch
_SHORT_CONTEXT = 4  # the rows before a piece that does not keep its whole context
_SHARE_WITH_WHOLE_CONTEXT = 0.25
_SAMPLED_SHARDS = 2
_STATES_PER_ROW = 4  # three taps, and the final hidden state
_LARGEST_TAP = 1e30  # taps are not normed, and Gemma 3's exceed fp16
_MOST_BYTES = 20_000_000_000  # of taps on disk
_SHARE_OF_FREE_DISK = 0.5
_GROUP_BYTES = 200_000_000  # of shards, whose conversations are shuffled together if they fit


class TappedConversation(NamedTuple):
    """A prompt and its answer. Row t holds the states at position t, and the token at t + 1."""

    tokens: Tensor  # [T]
    states: Tensor  # [T, 4H]: three taps, and the final hidden state
    answer_length: int  # the answer's tokens are the last


def taps_for(model: DecoderConfig) -> list[int]:
    """The layers that EAGLE-3's authors tap, which other runtimes assume.

    In a model of few layers, some are repeated.
    """
    layers = len(model.layers)
    return sorted(min(max(tap, 0), layers) for tap in (2, layers // 2, layers - 3))


def keep_taps(shard_path: Path, tapped: Shard, fingerprint: str) -> None:
    """Write a shard's taps beside it, if the disk has room to spare."""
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


def packed(conversations: Sequence[TappedConversation]) -> tuple[Shard, Tensor]:
    """Lay the conversations end to end. Also return the rows whose token belongs to an answer."""
    texts = [conversation.tokens.tolist() for conversation in conversations]
    data = laid_end_to_end(texts, [conversation.states for conversation in conversations])
    answer_rows = []
    end = 0
    for conversation in conversations:
        end += len(conversation.tokens)
        answer_rows.append(torch.arange(end - conversation.answer_length, end))
    return data, torch.cat(answer_rows)


class ConversationPiece(NamedTuple):
    """Some consecutive rows of a conversation."""

    tokens: Tensor
    states: Tensor
    starts: range  # the rows at which drafts start. Earlier rows are context, and later ones labels


def pieces_of(
    conversation: TappedConversation, depth: int, generator: torch.Generator
) -> Iterator[ConversationPiece]:
    """Cut an answer into pieces, each with some context before it and `depth` labels after it.

    A batch of a few whole answers has too few topics to learn well from. Context costs time, so
    only some pieces keep all of theirs.
    """
    length = len(conversation.tokens)
    answer_start = length - conversation.answer_length
    shift = int(torch.randint(_PIECE_TOKENS, (), generator=generator))  # so that the cuts vary
    if conversation.answer_length <= _PIECE_TOKENS:  # a short answer stays whole
        shift = 0
    for cut in range(answer_start - shift, length, _PIECE_TOKENS):
        start = max(cut, answer_start)
        end = min(cut + _PIECE_TOKENS, length)
        has_whole_context = torch.rand((), generator=generator) < _SHARE_WITH_WHOLE_CONTEXT
        first_row = 0 if has_whole_context else max(0, start - _SHORT_CONTEXT)
        rows = slice(first_row, end + depth)
        starts = range(start - first_row, end - first_row)
        yield ConversationPiece(conversation.tokens[rows], conversation.states[rows], starts)


def batches_of(
    pieces: list[ConversationPiece], generator: torch.Generator
) -> Iterator[tuple[Shard, Tensor]]:
    """Shuffle the pieces into batches. Each comes with the rows at which drafts start, shuffled."""
    order = torch.randperm(len(pieces), generator=generator).tolist()
    batch: list[ConversationPiece] = []
    starts: list[int] = []
    rows = 0
    for index in order:
        piece = pieces[index]
        batch.append(piece)
        starts += [rows + start for start in piece.starts]
        rows += len(piece.tokens)
        is_full = len(starts) >= _BATCH_ANSWER_TOKENS or rows >= _BATCH_ROWS
        if is_full or index == order[-1]:
            texts = [member.tokens.tolist() for member in batch]
            data = laid_end_to_end(texts, [member.states for member in batch])
            yield data, torch.tensor(starts)[torch.randperm(len(starts), generator=generator)]
            batch = []
            starts = []
            rows = 0


def _in_pools(conversations: Iterable[TappedConversation]) -> Iterator[list[TappedConversation]]:
    """Group the conversations into lists, each about as large as may be held in memory."""
    pool = []
    pool_bytes = 0
    for conversation in conversations:
        pool.append(conversation)
        pool_bytes += conversation.states.nbytes
        if pool_bytes >= MOST_TAPPED_BYTES:
            yield pool
            pool = []
            pool_bytes = 0
    if pool:
        yield pool


class TappedCorpus:
    """A corpus's answers as conversations, each after its prompt.

    An older shard holds no prompts, so its answers come after the tokens of `opening`.
    """

    def __init__(
        self, corpus: Corpus, checkpoint: Checkpoint, opening: Sequence[int], depth: int
    ) -> None:
        self._corpus = corpus
        self._checkpoint = checkpoint
        self._opening = torch.tensor(opening)
        self._depth = depth
        self.tokens = corpus.tokens

    def groups(self, seed: int) -> list[list[Path]]:
        """The shards, in groups whose conversations are shuffled together."""
        return self._corpus.groups(seed, _GROUP_BYTES)

    def batches(
        self, group: Sequence[Path], generator: torch.Generator
    ) -> Iterator[tuple[Shard, Tensor]]:
        """One pass over a group of shards: each batch, and the rows at which its drafts start."""
        for pool in self.pools(group):
            pieces: list[ConversationPiece] = []
            for conversation in pool:
                pieces.extend(pieces_of(conversation, self._depth, generator))
            yield from batches_of(pieces, generator)

    def pools(self, paths: Iterable[Path]) -> Iterator[list[TappedConversation]]:
        """The conversations to train on, as many at a time as fit in memory."""
        return _in_pools(self._conversations(paths, self._corpus.trained))

    def sample(self, tokens: int) -> Shard:
        """Up to `tokens` rows of the first answers, without their prompts."""
        # The first answer is always trained on, so the first shards give at least one pool.
        paths = list(self._corpus.trained)[:_SAMPLED_SHARDS]
        data, answer_rows = packed(next(self.pools(paths)))
        return Shard(*(field[answer_rows[:tokens]] for field in data))

    def held_out(self) -> list[TappedConversation]:
        """As many of the held-out conversations as fit in memory."""
        held = self._corpus.held
        return next(_in_pools(self._conversations(list(held), held)))

    def _conversations(
        self, paths: Iterable[Path], is_chosen: Mapping[Path, Tensor]
    ) -> Iterator[TappedConversation]:
        """The chosen conversations. `is_chosen` has a flag for each answer of each shard."""
        for path in paths:
            if is_chosen[path].any():
                yield from self._read(path, is_chosen[path].nonzero()[:, 0].tolist())

    def _read(self, path: Path, indices: list[int]) -> Iterator[TappedConversation]:
        """The conversations of one shard that have these indices."""
        shard, stored_prompts = read_with_prompts(path, self._checkpoint.fingerprint)
        answers = list(answers_of(shard))
        if stored_prompts is None:
            prompts = [self._opening] * len(answers)
        else:
            lengths = stored_prompts.prompt_lengths.tolist()
            prompts = list(stored_prompts.prompt_tokens.split(lengths))
        texts = [torch.cat(parts).int() for parts in zip(prompts, answers, strict=True)]

        row_bytes = _STATES_PER_ROW * shard.hidden[0].nbytes
        fits_in_memory = sum(len(text) for text in texts) * row_bytes < MOST_TAPPED_BYTES
        all_states = self._states_of_shard(path, texts) if fits_in_memory else None
        for index in indices:
            text = texts[index]
            # A view would keep the whole shard's states in memory.
            states = all_states[index].clone() if all_states else self._compute(text[:-1])
            yield TappedConversation(text[1:], states, len(answers[index]))

    def _states_of_shard(self, path: Path, texts: list[Tensor]) -> Sequence[Tensor]:
        """Each text's states, from the shard's file of taps, or else computed and kept there."""
        fingerprint = self._checkpoint.fingerprint
        shifted = [text[1:] for text in texts]
        try:
            tapped = read_shard(_taps_path(path), fingerprint, _LARGEST_TAP)
        except BuildError:  # the file is absent or damaged
            tapped = None
        if tapped is None or not torch.equal(tapped.tokens, torch.cat(shifted)):
            states = (self._compute(text[:-1]) for text in texts)
            tapped = laid_end_to_end([text.tolist() for text in shifted], states)
            keep_taps(path, tapped, fingerprint)
        return tapped.hidden.split([len(text) for text in shifted])

    @cached_property
    def _decoder(self) -> Decoder:
        """The model, which is loaded only if some taps must be computed."""
        config = self._checkpoint.config
        decoder = self._checkpoint.load_decoder(
            config.max_positions, hardware.model_dtype(), hardware.training_device()
        )
        decoder.taps = taps_for(config.decoder)
        return decoder

    @torch.no_grad()
    def _compute(self, tokens: Tensor) -> Tensor:
        """Run the model over one text, and return its taps and hidden states, [T, 4H]."""
        like = self._decoder.embedding.weight
        # The next power of two, since on a GPU each size of cache compiles a kernel.
        capacity = 1 << len(tokens).bit_length()
        caches = [spec.empty(like, 1, capacity) for spec in self._checkpoint.config.decoder.caches]
        return states_of(self._decoder(DecoderInputs.of_text(tokens.to(like.device)), caches))

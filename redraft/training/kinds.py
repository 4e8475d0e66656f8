"""The kinds of drafter that can be trained, each with the data that it reads."""

from collections.abc import Callable
from typing import NamedTuple

from redraft.checkpoints.checkpoint import Checkpoint
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.training.corpus import Corpus
from redraft.training.evaluation import as_conversations
from redraft.training.fitting import Examples
from redraft.training.options import TrainingOptions
from redraft.training.selfplay import ChatFrame
from redraft.training.shards import Shard
from redraft.training.students.eagle3_student import Eagle3Design, Eagle3Student
from redraft.training.students.redrafter_student import ReDrafterDesign, ReDrafterStudent
from redraft.training.students.student import Student
from redraft.training.taps import Conversation, TappedCorpus

_WHITENING_SAMPLE = 30_000


class Training(NamedTuple):
    student: Student
    examples: Examples
    held_out: Callable[[], list[Conversation]]
    scored_depth: int  # as an engine for a CPU drafts


def _redrafter(
    options: TrainingOptions, checkpoint: Checkpoint, tokenizer: Tokenizer, corpus: Corpus
) -> Training:
    first = next(group for group in corpus.groups(0) if any(corpus.trained[p].any() for p in group))
    sample = Shard(*(part[:_WHITENING_SAMPLE] for part in corpus.load(first)))
    weights = checkpoint.embedding_weight(), checkpoint.head_weight()
    student = ReDrafterStudent(
        ReDrafterDesign(),
        *weights,
        corpus.token_counts,
        sample,
        compact=not options.apple_format,
        soft_cap=checkpoint.config.decoder.soft_cap,
    )
    return Training(student, corpus, lambda: as_conversations(corpus.held_out), scored_depth=4)


def _eagle3(
    options: TrainingOptions, checkpoint: Checkpoint, tokenizer: Tokenizer, corpus: Corpus
) -> Training:
    frame, design = ChatFrame.of(tokenizer), Eagle3Design()
    tapped = TappedCorpus(corpus, checkpoint, [*frame.before, *frame.after] or [0], design.depth)
    sample = tapped.sample(_WHITENING_SAMPLE)
    student = Eagle3Student(design, checkpoint, corpus.token_counts, sample)
    return Training(student, tapped, tapped.held_out, scored_depth=5)


KINDS = {"redrafter": _redrafter, "eagle3": _eagle3}

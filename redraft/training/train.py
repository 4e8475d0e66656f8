"""From a checkpoint to a drafter: the model writes its own data, and the drafter learns from it."""

import hashlib
import json
import math
import shlex
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

import torch

from redraft import backends, checks
from redraft.errors import BuildError, CheckpointError, PromptError, RedraftError
from redraft.jsonfile import read_object
from redraft.models.checkpoint import Checkpoint
from redraft.models.drafter_files import MODEL_TYPE, Provenance, save_drafter
from redraft.models.hub import locate
from redraft.models.redrafter import ReDrafter
from redraft.progress import Reporter
from redraft.prompt_files import read_prompts
from redraft.staging import staged
from redraft.tokenizer import Tokenizer, end_tokens
from redraft.training.corpus import Corpus
from redraft.training.evaluation import Score, evaluate, greedy_answers
from redraft.training.fitting import Fitting
from redraft.training.journal import Journal
from redraft.training.selfplay import ANSWER_TOKENS, SelfPlay, capacity_for
from redraft.training.shards import Shard, read_shard, shard_path, write_shard
from redraft.training.student import Design, Student

DEFAULT_MINUTES = 30.0
_SHARD_TOKENS = 25_000
_LONGEST_PROMPT = 1024
_WHITENING_SAMPLE = 30_000
# Shares of --minutes by which the data is written and the fitting is over. Scoring takes the rest.
_DATA_DONE, _FITTING_DONE = 0.7, 0.96
_SAVE_EVERY_SECONDS = 60


@dataclass(frozen=True)
class TrainingOptions:
    model: str
    revision: str | None = None
    data: Path | None = None
    data_dir: Path | None = None
    minutes: float | None = None
    tokens: int | None = None
    epochs: int = 3
    apple_format: bool = False

    def __post_init__(self) -> None:
        checks.integer("epochs", self.epochs, 1)
        if self.minutes is not None:
            checks.number("minutes", self.minutes, 0, 1e6, above=True)
        if self.tokens is not None:
            checks.integer("tokens", self.tokens, 1)

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or (math.inf if self.tokens else DEFAULT_MINUTES))


def train_drafter(options: TrainingOptions, out: Path, reporter: Reporter) -> Score | None:
    """Write a drafter to `out`. Return its held-out score, if there was data enough to hold out."""
    with staged(out, _check_is_drafter) as folder:
        data_dir = (
            options.data_dir or out.resolve().with_name(f"{out.resolve().name}.data")
        ).resolve()
        if data_dir.is_relative_to(out.resolve()):
            raise BuildError("--data-dir lies inside --out, which gets replaced. Choose another.")
        checkpoint = Checkpoint(locate(options.model, options.revision))
        tokenizer = Tokenizer.of_checkpoint(checkpoint.source.folder)
        if tokenizer is None:
            raise CheckpointError(
                f"{options.model} has no tokenizer, and training needs one. Add it."
            )
        prompts = (
            _read_prompts(options.data, checkpoint, tokenizer, reporter) if options.data else None
        )
        if prompts:  # data from other prompts must not be taken for these
            data_dir /= f"prompts-{hashlib.sha256(json.dumps(prompts).encode()).hexdigest()[:12]}"
        try:
            data_dir.mkdir(parents=True, exist_ok=True)
        except OSError as cause:
            raise BuildError(
                f"Cannot make {data_dir}: {cause.strerror}. Choose another --data-dir."
            ) from cause

        settings = {name: str(value) for name, value in asdict(options).items()}
        journal = Journal(data_dir, settings)
        listed = [shard_path(data_dir, index) for index in range(journal.get("shards", 0))]
        if not all(path.exists() for path in listed):  # as when a damaged one was deleted
            journal.discard()
            journal = Journal(data_dir, settings)
        if journal.get("shards") is None:
            reporter.say(f"The training data is kept in {data_dir}, for later runs too.")
            shards = _write_data(
                options, checkpoint, tokenizer, prompts, data_dir, journal, reporter
            )
            journal.save(shards=shards, fitting_began=journal.seconds)
        paths = [shard_path(data_dir, index) for index in range(journal.get("shards"))]
        corpus = Corpus(paths, checkpoint.fingerprint, checkpoint.config.decoder.vocab_size)
        drafter = _fit(options, checkpoint, corpus, journal, reporter)

        score = None
        if len(corpus.held_out.tokens):
            with reporter.task("Scoring on held-out answers"):
                held_out = greedy_answers(corpus.held_out, checkpoint.head_weight())
                score = evaluate(drafter, checkpoint.embedding_weight(), held_out)
        provenance = Provenance(
            options.model, checkpoint.fingerprint, Design().depth, _command(options)
        )
        save_drafter(drafter, folder, provenance, compact=not options.apple_format)
    journal.discard()
    return score


def _device() -> torch.device:
    return torch.device("cuda" if backends.gpu_capability() else "cpu")


def _read_prompts(
    path: Path, checkpoint: Checkpoint, tokenizer: Tokenizer, reporter: Reporter
) -> list[list[int]]:
    longest = min(_LONGEST_PROMPT, checkpoint.config.max_positions - ANSWER_TOKENS)
    kept, too_long = {}, []
    for prompt in read_prompts(path):
        try:
            tokens = tokenizer.encode_turns(prompt.messages)
        except PromptError as cause:
            raise PromptError(f"{path}, line {prompt.line}: {cause}") from None
        if len(tokens) <= longest:
            kept[tuple(tokens)] = tokens
        else:
            too_long.append(prompt.line)
    if not kept:
        raise PromptError(f"Every prompt in {path} is over {longest} tokens. Shorten them.")
    if too_long:
        reporter.say(
            f"Left out {len(too_long)} prompts of over {longest} tokens, "
            f"the first on line {too_long[0]}."
        )
    return list(kept.values())


def _write_data(
    options: TrainingOptions,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    prompts: list[list[int]] | None,
    folder: Path,
    journal: Journal,
    reporter: Reporter,
) -> int:
    """Add shards to those in `folder` until there are tokens enough or the time is up."""
    wanted, allowed = options.tokens or math.inf, options.seconds * _DATA_DONE
    play, tokens = None, 0
    with reporter.task("Writing training data", 1.0) as advance:
        shown = 0.0

        def go_on(written: int) -> bool:
            nonlocal shown
            share = max((tokens + written) / wanted, journal.seconds / allowed)
            advance(share - shown)
            shown = share
            return journal.seconds < allowed

        for index in count():
            path = shard_path(folder, index)
            if tokens >= wanted or (tokens and not path.exists() and not go_on(0)):
                break
            if not path.exists():
                play = play or _self_play(checkpoint, tokenizer, prompts)
                shard = play.write_shard(index, int(min(_SHARD_TOKENS, wanted)), go_on)
                write_shard(path, shard, checkpoint.fingerprint)
                journal.save()
            tokens += len(read_shard(path, checkpoint.fingerprint).tokens)
    return index


def _self_play(
    checkpoint: Checkpoint, tokenizer: Tokenizer, prompts: list[list[int]] | None
) -> SelfPlay:
    has_bf16 = _device().type == "cuda" and not backends.gpu_lacks_bf16()
    dtype = torch.bfloat16 if has_bf16 else torch.float32
    decoder = checkpoint.load_decoder(capacity_for(tokenizer, prompts), dtype, _device())
    ends = end_tokens(checkpoint.end_tokens(), tokenizer, decoder.config.vocab_size)
    return SelfPlay(decoder, tokenizer, ends, prompts)


def _fit(
    options: TrainingOptions,
    checkpoint: Checkpoint,
    corpus: Corpus,
    journal: Journal,
    reporter: Reporter,
) -> ReDrafter:
    sample = Shard(*(part[:_WHITENING_SAMPLE].clone() for part in corpus.load(corpus.groups(0)[0])))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        embedding, head = checkpoint.embedding_weight(), checkpoint.head_weight()
        student = Student(Design(), embedding, head, corpus.token_counts, sample)
    fitting = Fitting(student.to(_device()), corpus, options.epochs)
    if state := journal.get("fitting"):
        fitting.restore(state)
    began, saved_at, shown = journal.get("fitting_began"), journal.seconds, 0.0
    # If the data ran over its time, the fitting still gets its own.
    allowed = max(
        options.seconds * _FITTING_DONE - began, options.seconds * (_FITTING_DONE - _DATA_DONE)
    )
    with reporter.task(f"Training on {corpus.tokens:,} tokens", 1.0) as advance:
        for data, starts in fitting.batches():
            share_of_time = (journal.seconds - began) / allowed
            if share_of_time >= 1:
                break
            fitting.step(data, starts, share_of_time)
            share = max(fitting.share_done, share_of_time)
            advance(share - shown)
            shown = share
            if journal.seconds > saved_at + _SAVE_EVERY_SECONDS:
                journal.save(fitting=fitting.state())
                saved_at = journal.seconds
    return student.graduate()


def _command(options: TrainingOptions) -> str:
    """The command that makes this drafter, less the folders, which are the user's own affair."""
    words = ["redraft", "train", options.model, "--out", "DIR"]
    for name in ("revision", "minutes", "tokens", "epochs"):
        if (value := getattr(options, name)) is not None:
            words += [f"--{name}", str(value)]
    words += ["--data", options.data.name] if options.data else []
    return shlex.join(words + ["--apple-format"] * options.apple_format)


def _check_is_drafter(folder: Path) -> None:
    try:
        is_drafter = (
            read_object(folder / "config.json", BuildError, "").get("model_type") == MODEL_TYPE
        )
    except RedraftError:
        is_drafter = False
    if not is_drafter or {path.name for path in folder.iterdir()} - {
        "config.json",
        "model.safetensors",
    }:
        raise BuildError(f"{folder} holds more than a drafter, so it stays. Choose another --out.")

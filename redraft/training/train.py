"""From a checkpoint to a drafter: the model writes its own data, and the drafter learns from it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import torch

from redraft.checkpoints.checkpoint import Checkpoint, open_model
from redraft.checkpoints.drafters.provenance import OWN_FIELDS, Provenance
from redraft.checkpoints.drafters.redrafter_files import MODEL_TYPE
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import BuildError, CheckpointError, RedraftError
from redraft.format.paths import user_path, writing
from redraft.format.staging import staged
from redraft.jsonfile import read_object
from redraft.models.drafters.graph_drafter import GraphDrafter
from redraft.progress import Reporter
from redraft.training.corpus import Corpus
from redraft.training.data import write_data
from redraft.training.evaluation import HeldOutScore, as_conversations, evaluate, greedy_answers
from redraft.training.fitting import Fitting, TrainingSet
from redraft.training.hardware import training_device
from redraft.training.journal import Journal
from redraft.training.options import DATA_DONE, FITTING_DONE, TrainingOptions
from redraft.training.selfplay import ChatFrame
from redraft.training.shards import Shard, shard_path
from redraft.training.students.eagle3_student import Eagle3Design, Eagle3Student
from redraft.training.students.redrafter_student import ReDrafterDesign, ReDrafterStudent
from redraft.training.students.student import Student
from redraft.training.taps import TappedConversation, TappedCorpus, discard_taps
from redraft.training.user_prompts import UserPrompts

_SAVE_EVERY_SECONDS = 60
_WHITENING_TOKENS = 30_000  # A student estimates its inputs' covariance from this many.
_DRAFTER_FILES = {"config.json", "model.safetensors"}


class _TrainingSetup(NamedTuple):
    """What depends on the kind of drafter."""

    student: Student
    training_set: TrainingSet
    load_held_out: Callable[[], list[TappedConversation]]
    scored_depth: int  # the draft length that an engine for a CPU would use


def train_drafter(options: TrainingOptions, out: Path, reporter: Reporter) -> HeldOutScore | None:
    """Write a drafter to `out`. Return its score, if there was enough data to hold some out."""
    out = user_path(out).resolve()
    with staged(out, _check_is_drafter) as folder:
        data_dir = user_path(options.data_dir or out.with_name(f"{out.name}.data")).resolve()
        if data_dir.is_relative_to(out):
            raise BuildError("--data-dir lies inside --out, which gets replaced. Choose another.")
        checkpoint, tokenizer = _open_model(options, reporter)
        prompts, data_dir = _prepare_data_dir(options, data_dir, checkpoint, tokenizer, reporter)
        with reporter.task("Checking the weights"):
            fingerprint = checkpoint.fingerprint

        settings = {name: str(value) for name, value in asdict(options).items()}
        journal = Journal(data_dir, settings)
        if journal.get("shards") is None:
            reporter.say(f"The training data is kept in {data_dir}, for later runs too.")
            shard_count = write_data(
                options, checkpoint, tokenizer, prompts, data_dir, journal, reporter
            )
            journal.save(shards=shard_count, fitting_began=journal.seconds)
        paths = [shard_path(data_dir, index) for index in range(journal.get("shards"))]
        with reporter.task("Reading the training data", len(paths)) as advance:
            corpus = Corpus(paths, fingerprint, checkpoint.config.decoder.vocab_size, advance)

        with reporter.task("Setting the drafter up"), torch.random.fork_rng():
            torch.manual_seed(0)
            if options.kind == "eagle3":
                setup = _set_up_eagle3(checkpoint, tokenizer, corpus)
            else:
                setup = _set_up_redrafter(checkpoint, corpus, compact=not options.apple_format)
        _fit(options, setup, journal, reporter)
        drafter = setup.student.to_drafter()
        _check_finite(drafter, journal, data_dir)

        score = None
        if len(corpus.held_out.tokens):
            with reporter.task("Scoring on held-out answers"):
                held_out = greedy_answers(setup.load_held_out(), checkpoint.lm_head_weight())
                embedding = checkpoint.embedding_weight()
                score = evaluate(drafter, embedding, held_out, setup.scored_depth)
        provenance = Provenance(
            base_model=options.model,
            base_fingerprint=fingerprint,
            trained_depth=setup.student.depth,
            command=options.command,
        )
        setup.student.save(folder, provenance)
    journal.discard()
    discard_taps(data_dir)
    return score


def _open_model(options: TrainingOptions, reporter: Reporter) -> tuple[Checkpoint, Tokenizer]:
    with reporter.task(f"Reading {options.model}"):
        checkpoint = open_model(options.model, options.revision)
        tokenizer = checkpoint.load_tokenizer()
    if tokenizer is None:
        raise CheckpointError(f"{options.model} has no tokenizer, and training needs one. Add it.")
    return checkpoint, tokenizer


def _prepare_data_dir(
    options: TrainingOptions,
    data_dir: Path,
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    reporter: Reporter,
) -> tuple[list[Sequence[int]] | None, Path]:
    """Return the prompts from --data, if any, and the folder for the shards, which is created.

    The answers to a user's prompts go in a subfolder of `data_dir`.
    """
    prompts = None
    with writing(data_dir, "--data-dir"):
        if options.data:
            user_prompts = UserPrompts(
                user_path(options.data),
                tokenizer,
                max_positions=checkpoint.config.max_positions,
                tokens=options.most_tokens,
                reporter=reporter,
            )
            prompts, data_dir = user_prompts.take(data_dir)
        data_dir.mkdir(parents=True, exist_ok=True)
    return prompts, data_dir


def _set_up_redrafter(checkpoint: Checkpoint, corpus: Corpus, *, compact: bool) -> _TrainingSetup:
    # A group may have nothing to train on, if all its answers are repeated or held out.
    first_usable_group = next(
        group for group in corpus.groups(0) if any(corpus.trained[path].any() for path in group)
    )
    data = corpus.load(first_usable_group)
    student = ReDrafterStudent(
        ReDrafterDesign(),
        embedding=checkpoint.embedding_weight(),
        lm_head=checkpoint.lm_head_weight(),
        token_counts=corpus.token_counts,
        sample=Shard(*(tensor[:_WHITENING_TOKENS] for tensor in data)),
        compact=compact,
        soft_cap=checkpoint.config.decoder.soft_cap,
    )
    return _TrainingSetup(
        student, corpus, load_held_out=lambda: as_conversations(corpus.held_out), scored_depth=4
    )


def _set_up_eagle3(checkpoint: Checkpoint, tokenizer: Tokenizer, corpus: Corpus) -> _TrainingSetup:
    design = Eagle3Design()
    frame = ChatFrame.of(tokenizer)
    # Older shards hold no prompts, so their answers follow an empty message, or at least a token.
    default_prompt = (frame.before + frame.after) or [0]
    tapped = TappedCorpus(corpus, checkpoint, default_prompt, design.depth)
    sample = tapped.sample(_WHITENING_TOKENS)
    student = Eagle3Student(design, checkpoint, corpus.token_counts, sample)
    return _TrainingSetup(student, tapped, load_held_out=tapped.held_out, scored_depth=5)


def _fit(
    options: TrainingOptions, setup: _TrainingSetup, journal: Journal, reporter: Reporter
) -> None:
    """Train the student from where the journal left off, until the epochs or the time run out."""
    fitting = Fitting(setup.student.to(training_device()), setup.training_set, options.epochs)
    state = journal.get("fitting")
    if state and state["student"].keys() != setup.student.state_dict().keys():
        reporter.say("Another version of redraft began this run, so it trains anew on its data.")
        journal.save(fitting=None, fitting_began=journal.seconds)
    elif state:
        fitting.restore(state)

    began_at = journal.get("fitting_began")
    saved_at = journal.seconds
    # If writing the data ran over its time, the fitting still gets its planned share.
    seconds_left = options.seconds * FITTING_DONE - began_at
    planned_seconds = options.seconds * (FITTING_DONE - DATA_DONE)
    allowed_seconds = max(seconds_left, planned_seconds)
    with reporter.share(f"Training on {setup.training_set.tokens:,} tokens") as show_progress:
        for data, starts in fitting.batches():
            share_of_time = (journal.seconds - began_at) / allowed_seconds
            if share_of_time >= 1:
                break
            fitting.step(data, starts, share_of_time)
            show_progress(max(fitting.share_done, share_of_time))
            if journal.seconds > saved_at + _SAVE_EVERY_SECONDS:
                journal.save(fitting=fitting.state())
                saved_at = journal.seconds


def _check_finite(drafter: GraphDrafter, journal: Journal, data_dir: Path) -> None:
    """Refuse weights that are not finite in fp16, in which they are saved."""
    if not all(weight.half().isfinite().all() for weight in drafter.parameters()):
        journal.discard()  # Otherwise the next run would resume from these weights.
        raise BuildError(
            "Training ended in weights that are too large or not numbers, so no drafter was "
            f"written. Run it again; if that ends alike, delete the data in {data_dir} first."
        )


def _check_is_drafter(folder: Path) -> None:
    """Refuse to replace a folder unless it holds a drafter and nothing else."""
    try:
        config = read_object(folder / "config.json", BuildError, "")
        is_drafter = config.get("model_type") == MODEL_TYPE or OWN_FIELDS in config
    except RedraftError:
        is_drafter = False
    if not is_drafter or any(path.name not in _DRAFTER_FILES for path in folder.iterdir()):
        raise BuildError(f"{folder} holds more than a drafter, so it stays. Choose another --out.")

"""From a checkpoint to a drafter: the model writes its own data, and the drafter learns from it."""

from dataclasses import asdict
from pathlib import Path

import torch

from redraft.checkpoints.checkpoint import open_model
from redraft.checkpoints.drafters.provenance import OWN_FIELDS, Provenance
from redraft.checkpoints.drafters.redrafter_files import MODEL_TYPE
from redraft.errors import BuildError, CheckpointError, RedraftError
from redraft.format.paths import user_path, writing
from redraft.format.staging import staged
from redraft.jsonfile import read_object
from redraft.models.drafters.graph_drafter import GraphDrafter
from redraft.progress import Reporter
from redraft.training.corpus import Corpus
from redraft.training.data import write_data
from redraft.training.evaluation import Score, evaluate, greedy_answers
from redraft.training.fitting import Fitting
from redraft.training.hardware import training_device
from redraft.training.journal import Journal
from redraft.training.kinds import KINDS, Training
from redraft.training.options import DATA_DONE, FITTING_DONE, TrainingOptions
from redraft.training.shards import shard_path
from redraft.training.taps import discard_taps
from redraft.training.user_prompts import UserPrompts

_SAVE_EVERY_SECONDS = 60


def train_drafter(options: TrainingOptions, out: Path, reporter: Reporter) -> Score | None:
    """Write a drafter to `out`. Return its held-out score, if there was data enough to hold out."""
    out = user_path(out).resolve()
    with staged(out, _check_is_drafter) as folder:
        data_dir = user_path(options.data_dir or out.with_name(f"{out.name}.data")).resolve()
        if data_dir.is_relative_to(out):
            raise BuildError("--data-dir lies inside --out, which gets replaced. Choose another.")
        with reporter.task(f"Reading {options.model}"):
            checkpoint = open_model(options.model, options.revision)
            tokenizer = checkpoint.load_tokenizer()
        if tokenizer is None:
            raise CheckpointError(
                f"{options.model} has no tokenizer, and training needs one. Add it."
            )
        prompts = None
        with writing(data_dir, "--data-dir"):
            if options.data:
                limits = checkpoint.config.max_positions, options.most_tokens
                given = UserPrompts(user_path(options.data), tokenizer, *limits, reporter)
                prompts, data_dir = given.take(data_dir)
            data_dir.mkdir(parents=True, exist_ok=True)
        with reporter.task("Checking the weights"):
            fingerprint = checkpoint.fingerprint

        settings = {name: str(value) for name, value in asdict(options).items()}
        journal = Journal(data_dir, settings)
        if journal.get("shards") is None:
            reporter.say(f"The training data is kept in {data_dir}, for later runs too.")
            shards = write_data(
                options, checkpoint, tokenizer, prompts, data_dir, journal, reporter
            )
            journal.save(shards=shards, fitting_began=journal.seconds)
        paths = [shard_path(data_dir, index) for index in range(journal.get("shards"))]
        with reporter.task("Reading the training data", len(paths)) as advance:
            corpus = Corpus(paths, fingerprint, checkpoint.config.decoder.vocab_size, advance)
        with reporter.task("Setting the drafter up"), torch.random.fork_rng():
            torch.manual_seed(0)
            training = KINDS[options.kind](options, checkpoint, tokenizer, corpus)
        _fit(options, training, journal, reporter)
        drafter = training.student.graduate()
        _check_finite(drafter, journal, data_dir)

        score = None
        if len(corpus.held_out.tokens):
            with reporter.task("Scoring on held-out answers"):
                held_out = greedy_answers(training.held_out(), checkpoint.head_weight())
                embedding = checkpoint.embedding_weight()
                score = evaluate(drafter, embedding, held_out, training.scored_depth)
        depth = training.student.depth
        training.student.save(
            folder, Provenance(options.model, fingerprint, depth, options.command)
        )
    journal.discard()
    discard_taps(data_dir)
    return score


def _fit(
    options: TrainingOptions, training: Training, journal: Journal, reporter: Reporter
) -> None:
    fitting = Fitting(training.student.to(training_device()), training.examples, options.epochs)
    state = journal.get("fitting")
    if state and state["student"].keys() != training.student.state_dict().keys():
        reporter.say("Another version of redraft began this run, so it trains anew on its data.")
        journal.save(fitting=None, fitting_began=journal.seconds)
    elif state:
        fitting.restore(state)
    began, saved_at = journal.get("fitting_began"), journal.seconds
    # If the data ran over its time, the fitting still gets its own.
    allowed = max(
        options.seconds * FITTING_DONE - began, options.seconds * (FITTING_DONE - DATA_DONE)
    )
    with reporter.share(f"Training on {training.examples.tokens:,} tokens") as show:
        for data, starts in fitting.batches():
            share_of_time = (journal.seconds - began) / allowed
            if share_of_time >= 1:
                break
            fitting.step(data, starts, share_of_time)
            show(max(fitting.share_done, share_of_time))
            if journal.seconds > saved_at + _SAVE_EVERY_SECONDS:
                journal.save(fitting=fitting.state())
                saved_at = journal.seconds


def _check_finite(drafter: GraphDrafter, journal: Journal, data_dir: Path) -> None:
    if not all(weight.half().isfinite().all() for weight in drafter.parameters()):  # as it is saved
        journal.discard()  # or the next run would go on from these weights
        raise BuildError(
            "Training ended in weights that are too large or not numbers, so no drafter was "
            f"written. Run it again; if that ends alike, delete the data in {data_dir} first."
        )


def _check_is_drafter(folder: Path) -> None:
    try:
        config = read_object(folder / "config.json", BuildError, "")
        is_drafter = config.get("model_type") == MODEL_TYPE or OWN_FIELDS in config
    except RedraftError:
        is_drafter = False
    if not is_drafter or {path.name for path in folder.iterdir()} - {
        "config.json",
        "model.safetensors",
    }:
        raise BuildError(f"{folder} holds more than a drafter, so it stays. Choose another --out.")

"""Seeded traffic through the real core, scheduler, tree-size choice and graph cache.

Only the model and the clock are made up. Requests have mixed settings, some have a constraint, and
they come in waves.
"""

import math
import random
from collections import Counter
from types import SimpleNamespace
from unittest import mock

from redraft import SamplingParams
from redraft.format.manifest import Manifest
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.request import Request
from redraft.runtime.worker.device import Cpu
from redraft.runtime.worker.executors.graphs import CapturedGraph, GraphCache
from redraft.runtime.worker.runner import Runner
from redraft.runtime.worker.shapes import SAMPLER_STAGES
from redraft.runtime.worker.worker import Worker
from tests.support import engines, tiny

_VOCABULARY, _MAX_SEQ_LEN = 2048, 4096
_SETTINGS = [
    *[{}] * 4,
    *[{"temperature": 0.8}] * 2,
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 40, "top_p": 0.95},
    {"temperature": 0.7, "repetition_penalty": 1.1},
    {"presence_penalty": 0.5},
    {"logprobs": 2},
]
_SCORES = [0.0, *(math.log(0.7 / rank**0.9) for rank in range(1, 32))]
_CONSTRAINED = 0.25


class _AnyText:
    """A constraint that the made-up tokens cannot break."""

    is_complete = False
    forced_token = dict
    take = after_draft = lambda self, token: self

    def mask(self):
        return b"\xff" * (_VOCABULARY // 8)


def gpu_sized_manifest(folder, max_batch_size):
    """With a GPU's default limits, around a tiny model."""
    model = tiny.random_model(vocab_size=_VOCABULARY, max_position_embeddings=_MAX_SEQ_LEN)
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    drafter = tiny.save_bigram_drafter(model, folder / "drafter")
    limits = {"beams": 8, "draft_len": 5, "max_nodes": 32, "max_seq_len": _MAX_SEQ_LEN}
    limits["max_batch_size"] = max_batch_size
    folder = engines.build(checkpoint, folder / "e", "torch", drafter, chunk=512, **limits)
    return Manifest.read(folder)


class MadeUpEngine:
    """An executor whose steps accept guesses at random, and take an 8B model's time."""

    machine = None
    skips_padding = True

    def __init__(self, runs_to_settle, rng):
        self.device, self._rng, self.seconds = Cpu(), rng, 0.0
        self.device.asynchronous, self.device.least_context = True, 256
        self.graphs = GraphCache(self.device, self._run, self._capture, runs_to_settle)
        self.replayed = False

    def launch(self, profile, tensors):
        self.replayed = False
        self.graphs.launch(profile, tensors)

    def _capture(self, profile, tensors):
        self._run(profile, tensors)
        runs = iter(range(1, self.graphs.runs_to_settle))

        def replay():
            self.replayed = next(runs, None) is None
            self._run(profile, tensors)

        return CapturedGraph(replay, None)

    def _run(self, profile, tensors):
        shape, rng = tensors.shape, self._rng
        out = {name: tensors[name].numpy() for name in ("accepted_path", "accepted_tokens")}
        for array in out.values():
            array.fill(-1)
        for row, size in enumerate(tensors["tree_sizes"].tolist()):
            length = 1
            while length < min(size, 6) and rng.random() < 0.72 - 0.4 / size:
                length += 1
            out["accepted_path"][row, :length] = range(length)
            out["accepted_tokens"][row, :length] = rng.choices(range(_VOCABULARY), k=length)
            tensors["num_accepted_tokens"][row] = length
        tensors["logits_finite"].fill_(True)
        scores = tensors["next_node_scores"].numpy()
        scores[:] = _SCORES if shape.stages.draft_rows else [0.0, *[-math.inf] * 31]
        # The root's children, for the rows whose trees the host merges.
        tensors["next_flat_tokens"].numpy()[:] = range(32)
        tensors["spec_decoding_mask"].numpy()[:, :, 0] = True
        nodes, drafts = shape.tokens, bool(shape.stages.draft_rows)
        sampling = 2e-6 * sum(shape.stages[:4])
        context = 4e-8 * shape.batch * shape.context
        self.seconds += (
            max(5e-3, 2.5e-5 * nodes) + 3e-6 * nodes + sampling + context + 4e-4 * drafts
        )


def simulate(manifest, runs_to_settle=1, steps=1500, seed=0):
    """After the server's warm-up: the share of steps that are replayed, and the padding."""
    rng = random.Random(seed)
    engine, tally = MadeUpEngine(runs_to_settle, rng), Counter()
    clock = SimpleNamespace(perf_counter=lambda: engine.seconds)
    with mock.patch("redraft.runtime.worker.device.time", clock):
        runner = Runner(manifest, engine)
        core = EngineCore(manifest, Worker(manifest, [runner]))
        core.warm_up(Reporter(quiet=True))
        warm, batches = len(engine.graphs), set()
        while tally["steps"] < steps:
            # A request takes about 100 steps, so the load swings from a tenth of a batch to 1.3.
            load = 0.7 + 0.6 * math.sin(tally["steps"] / 150)
            if not core.stats().busy or rng.random() < load * manifest.max_batch_size / 100:
                core.add(_request(manifest, rng))
            core.step()
            if core._call:
                call = runner._call
                tally += _counts(call, runner._inputs.stage_rows(call.batch, call.pick_counts))
                tally.update(steps=1, replayed=engine.replayed)
                if call.batch.feeds:
                    tally.update(prompt_steps=1, prompt_steps_replayed=engine.replayed)
                batches.add(len(call.batch.seq_slots))
    return {
        "replayed": tally["replayed"] / steps,
        "with_prompts": tally["prompt_steps"] / steps,
        "replayed_with_prompts": tally["prompt_steps_replayed"] / tally["prompt_steps"],
        "graphs_after_warm_up": warm,
        "graphs_at_the_end": len(engine.graphs),
        "batch_sizes_seen": len(batches),
        "mean_nodes": tally["nodes"] / tally["trees"],
        **{
            f"padded_{n}": tally[f"run {n}"] / tally[n]
            for n in ("rows", "tokens", "context", "stages")
        },
    }


def _request(manifest, rng):
    length = min(int(rng.lognormvariate(5.3, 1.0)) + 1, 3000)
    settings = {"max_tokens": rng.randint(20, 400), "seed": rng.getrandbits(32), "ignore_eos": True}
    params = SamplingParams(**rng.choice(_SETTINGS), **settings)
    constraint = _AnyText() if rng.random() < _CONSTRAINED else None
    prompt = rng.choices(range(_VOCABULARY), k=length)
    return Request(prompt, params, constraint=constraint)


def _counts(call, stage_rows):
    """What a step ran, beside what a CPU's exact shape would have."""
    shape = call.shape
    batch = call.batch
    rows = len(batch.sizes)
    longest = max(place.start + size for place, size in zip(batch.places, batch.sizes, strict=True))
    return Counter(
        {
            "trees": sum(map(bool, batch.tree_sizes)),
            "nodes": sum(batch.tree_sizes),
            "rows": rows,
            "run rows": shape.batch,
            "tokens": sum(batch.sizes),
            "run tokens": shape.tokens,
            "context": rows * longest,
            "run context": shape.batch * shape.context,
            # Here a stage lists each row once, whatever its number of picks.
            "stages": sum(len(stage_rows.get(name, ())) for name in SAMPLER_STAGES),
            "run stages": shape.batch * sum(bool(getattr(shape.stages, n)) for n in SAMPLER_STAGES),
        }
    )

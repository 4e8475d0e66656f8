"""Build a plan, load it, run it, and compare its tokens with the torch back end's."""

from benchmarks.gpu_check.part import HAS_GPU, NO_TENSORRT, lacks_tensorrt
from redraft import RedraftError, SamplingParams, backends
from redraft.format.manifest import Manifest
from redraft.tools.verify import rounding_limit
from tests.support import engines, reference, tiny
from tests.support.traces import SharedTraces

BACKEND = "tensorrt" if HAS_GPU else engines.DOUBLE
LONG, SHORT = (8192, 512) if HAS_GPU else (256, 64)
# Llama 3.1 8B's attention, whose cost the questions are about, in an otherwise small model.
SHAPE = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 32000}
TOKENS = 40
SAMPLED = {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "min_p": 0.02}
PENALISED = {"repetition_penalty": 0.7, "frequency_penalty": 0.8, "logit_bias": {5: 4.0}}
# In bf16 a near tie falls either way, for a few tokens in a hundred. A wrong stage misses most.
LEAST_AGREEMENT = 0.85 if HAS_GPU else 1


def options_for(variant):
    # TensorRT-RTX's default targets leave data-centre GPUs out, so only "default" relies on them.
    options = {"max_seq_len": SHORT if variant == "short" else LONG}
    options |= {"kv_cache": "paged"} if variant == "paged" else {}
    options |= {"gpu_targets": "current"} if HAS_GPU and variant != "default" else {}
    return options | {"dtype": "bf16" if HAS_GPU else "fp32"}


def run(scratch, variant):
    if lacks_tensorrt():
        yield NO_TENSORRT
        return
    folder, options = scratch / variant, options_for(variant)
    SharedTraces(scratch).install()
    model = tiny.random_model(max_position_embeddings=LONG, **(SHAPE if HAS_GPU else {}))
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    drafter = tiny.save_bigram_drafter(model, folder / "drafter")
    if not HAS_GPU and variant == "paged" and backends.installed(backends.RTX):
        engines.build(checkpoint, folder / "real", "tensorrt", drafter, **options)
        yield {"compiled_by_tensorrt_rtx": True}
    engines.build(checkpoint, folder / "engine", BACKEND, drafter, prove=True, **options)
    yield {"runs_on": BACKEND, "proved_on": Manifest.read(folder / "engine").proved_on}
    try:
        plan = engines.open_engine(folder / "engine", BACKEND)
    except RedraftError as refusal:
        yield {"loaded": False, "refusal": str(refusal)}
        is_rtx = backends.RTX in Manifest.read(folder / "engine").libraries
        if variant == "default" and is_rtx and not backends.rtx_runs_on(backends.gpu_capability()):
            return  # an answer, not a failure: its targets do not include this GPU
        raise
    yield {"loaded": True, "libraries": engines.core_of(plan).manifest.libraries}

    options.pop("gpu_targets", None)
    built = engines.build(checkpoint, folder / "torch", "torch", drafter, **options)
    with plan, engines.open_engine(built, "torch") as peer:
        found = {}
        for name, (lengths, settings) in cases(options["max_seq_len"]).items():
            found[name] = compare(plan, peer, lengths, settings)
            yield {"against_torch": found}
        limit = rounding_limit(engines.core_of(plan).manifest)
    assert all(case["agreement"] >= LEAST_AGREEMENT for case in found.values())
    assert all(case["largest_greedy_gap"] <= limit for case in found.values())
    assert found["greedy"]["tokens_per_step"] > 1.1
    (folder / "works").touch()


def cases(max_seq_len):
    """The lengths of the prompts that run together, and each one's settings."""
    mixed = [{}, SAMPLED, PENALISED, {"logprobs": 2, "tree_size": 1}, SAMPLED | PENALISED, {}]
    return {
        "greedy": ([20], [{}]),
        "plain": ([20], [{"tree_size": 1}]),
        "sampled": ([11], [SAMPLED]),
        "penalised": ([11], [PENALISED]),
        "batched": ([3, 20, 11, 1, 17, 9], mixed),
        "long": ([max_seq_len - TOKENS], [{}]),
    }


def compare(plan, peer, lengths, settings):
    """Two texts part for good at a near tie. So each of the plan's tokens is also compared with
    what the torch back end's logits give after the plan's own text."""
    prompts = tiny.random_prompts(lengths)
    common = {"max_tokens": TOKENS, "ignore_eos": True, "seed": 0, "tree_size": engines.MAX_NODES}
    params = [SamplingParams(**common | own) for own in settings]
    ours, theirs = (engine.generate(prompts, params) for engine in (plan, peer))
    agreed, gaps = [], [0.0]
    for prompt, own, given, done in zip(prompts, params, settings, ours, strict=True):
        tokens = done.token_ids
        logits = engines.score(peer, prompt + tokens[:-1]).logits[-TOKENS:]
        picks = (reference.next_token(x, prompt, tokens[:i], own) for i, x in enumerate(logits))
        agreed += map(int.__eq__, picks, tokens)
        if not given.keys() & (SAMPLED | PENALISED).keys():
            gap = (logits.amax(1) - logits[range(TOKENS), tokens]) / logits.abs().amax(1)
            gaps.append(float(gap.max()))
    return {
        "same_tokens": [a.token_ids == b.token_ids for a, b in zip(ours, theirs, strict=True)],
        "agreement": sum(agreed) / len(agreed),
        "largest_greedy_gap": max(gaps),
        "tokens_per_step": ours[0].stats.tokens_per_step,
    }

"""What TensorRT-RTX makes of a step, by its own list of kernels. None of them is run."""

import json
import re
from collections import Counter

import pytest

import redraft
from redraft import backends
from redraft.format.kernel_list import read_kernels
from redraft.format.manifest import KERNELS, Manifest
from tests.support import tiny
from tests.support.cli import redraft_command

pytestmark = pytest.mark.skipif(
    not backends.installed(backends.RTX) or backends.gpu_capability() is not None,
    reason="needs TensorRT-RTX, on a machine with no GPU",
)
LAYERS = 3
# The aim is 120. A greedy step has work for fewer than 100 of them: see docs/profiling.md.
MOST_OUTSIDE_THE_LAYERS = 143


def build(folder, **options):
    """Llama 3.1 8B's heads and vocabulary, in a narrow model."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128}
    sizes = {"hidden_size": 512, "vocab_size": 128256, "max_position_embeddings": 4096}
    model = tiny.random_model(num_hidden_layers=LAYERS, **heads, **sizes)
    checkpoint = tiny.save(model, folder / "model", tokenizer=False)
    drafter = tiny.save_random_drafter(model, folder / "drafter")
    options |= {"backend": "tensorrt", "dtype": "bf16", "quiet": True}
    return redraft.build(checkpoint, folder / "engine", drafter=drafter, **options)


def cache_traffic(folder, profile, context):
    """The bytes of the caches that a step reads, and all that its layers' attention writes."""
    manifest = Manifest.read(folder)
    axes = {axis: bounds.min for axis, bounds in manifest.signature.profiles[profile].items()}
    axes |= {"context": context, "blocks": context // manifest.block_size}
    caches = {name for name, spec in manifest.signature.tensors.items() if spec.role == "cache"}
    kernels = [k for k in read_kernels(folder / KERNELS)[profile] if k.layer == LAYERS - 1]
    readers = {k.name for k in kernels for access in k.reads if access.tensor in caches}
    read = sum(a.bytes(axes) for k in kernels for a in k.reads if a.tensor in caches)
    return readers, read, sum(a.bytes(axes) for k in kernels for a in k.writes)


def assert_nothing_copies_the_cache(folder):
    for profile in Manifest.read(folder).signature.profiles:
        (readers, short, written), (_, long, written_later) = (
            cache_traffic(folder, profile, context) for context in (128, 4096)
        )
        assert readers and all("mha" in name for name in readers)
        assert (short, long) == (128 * 2 * 2 * 128 * 2, 4096 * 2 * 2 * 128 * 2)
        assert written == written_later < long / 2


@pytest.fixture(scope="module", params=["sm_89", "sm_120"])
def plan(request, tmp_path_factory):
    return build(tmp_path_factory.mktemp("plan"), gpu_targets=request.param)


def test_the_kernels_of_a_default_plan(plan):
    assert Manifest.read(plan).draft_len == 5
    assert_nothing_copies_the_cache(plan)
    by_profile = read_kernels(plan / KERNELS)
    assert [*by_profile] == ["prompt", "generation", "plain", "batch"]
    for kernels in by_profile.values():
        counts = Counter(kernel.layer for kernel in kernels)
        assert 0 < counts[LAYERS - 1] <= 10 and counts[1] <= 10
        assert len(kernels) - 10 * LAYERS <= MOST_OUTSIDE_THE_LAYERS

    flags = ("--batch-size", 8, "--context", 4000, "--tree-size", 16)
    shown = redraft_command("profile", plan, *flags).out
    assert re.search("16 nodes at a context of 4000, for 8 requests: an estimate of", shown)
    stages = json.loads(redraft_command("profile", plan, *flags, "--json").out)["decode"][
        "estimate"
    ]
    live_cache = 8 * 4000 * LAYERS * 2 * 2 * 128 * 2
    attention = stages["attention"]
    assert (
        live_cache < attention["least_bytes"] < attention["bytes"] < 1.2 * attention["least_bytes"]
    )
    assert sum(len(stage["kernels"]) for stage in stages.values()) - 10 * LAYERS < 100


@pytest.mark.slow
def test_a_pool_is_read_in_place(tmp_path):
    assert_nothing_copies_the_cache(build(tmp_path, kv_cache="paged"))


@pytest.mark.slow
def test_one_ampere_target_makes_the_plan_copy_the_cache(tmp_path):
    folder = build(tmp_path, gpu_targets="sm_86,sm_89")
    readers, read, written = cache_traffic(folder, "generation", 4096)
    assert not any("mha" in name for name in readers)
    assert written > read == 4096 * 2 * 2 * 128 * 2

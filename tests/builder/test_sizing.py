"""The default context and cache, for models of published shapes. No weights are needed."""

import json
from unittest import mock

import pytest

from redraft import RedraftError, backends
from redraft.backends import BackendChoice
from redraft.builder.resolve import resolve
from redraft.builder.tensorrt import limits
from redraft.checkpoints.checkpoint import open_model
from redraft.format.recipe import Recipe
from tests.support import tiny
from tests.support.heads import Head

GB = 10**9
PLAN = BackendChoice("tensorrt", for_gpu=True, library="tensorrt_rtx", reason="")
TORCH_GPU = BackendChoice("torch", for_gpu=True, library=None, reason="")
CPU = BackendChoice("onnxruntime", for_gpu=False, library=None, reason="")


def shape(family, vocab, hidden, mlp, layers, heads, kv_heads, positions, **others):
    return {
        **{"model_type": family, "dtype": "bfloat16", "vocab_size": vocab, "hidden_size": hidden},
        **{"intermediate_size": mlp, "num_hidden_layers": layers, "num_attention_heads": heads},
        **{"num_key_value_heads": kv_heads, "max_position_embeddings": positions, **others},
    }


def longrope(head_size):
    factors = {"short_factor": [1.0] * (head_size // 2), "long_factor": [4.0] * (head_size // 2)}
    return {"type": "longrope", **factors}


LLAMA_1B = shape("llama", 128256, 2048, 8192, 16, 32, 8, 131072, tie_word_embeddings=True)
LLAMA_8B = shape("llama", 128256, 4096, 14336, 32, 32, 8, 131072)
LLAMA_70B = shape("llama", 128256, 8192, 28672, 80, 64, 8, 131072)
PHI_3 = shape("phi3", 32064, 3072, 8192, 32, 32, 32, 131072, rope_scaling=longrope(96))
PHI_3["original_max_position_embeddings"] = 4096
GEMMA_2_9B = shape("gemma2", 256000, 3584, 14336, 42, 16, 8, 8192, head_dim=256)
QWEN_3_5_9B = shape("qwen3_5_text", 248320, 4096, 12288, 32, 16, 4, 262144, head_dim=256)
LLAMA_8B_TOKEN_BYTES = 32 * 2 * 8 * 128 * 2


@pytest.fixture
def size(tmp_path, monkeypatch):
    """Resolve a build, for a GPU or a host of so many GB. With no `gpu`, there is none to ask."""

    def save(name, config):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "config.json").write_text(json.dumps(config))
        return str(tmp_path / name)

    def size(config, choice=PLAN, gpu=None, host=64, draft=None, **options):
        monkeypatch.setattr(backends, "gpu_capability", lambda: (8, 9) if gpu else None)
        monkeypatch.setattr(backends, "gpu_memory", lambda count: gpu and gpu * GB)
        monkeypatch.setattr(backends, "host_memory", lambda: host * GB)
        options = {"drafter": save("draft", draft) if draft else "ngram"} | options
        recipe, reporter = Recipe(save("model", config), **options), mock.Mock()
        resolved = resolve(recipe, open_model(recipe.model), choice, reporter)
        (size.said,) = [c.args[0] for c in reporter.say.call_args_list if "Context" in c.args[0]]
        return resolved

    return size


def chosen(resolved):
    return resolved.recipe.max_seq_len, resolved.recipe.kv_cache


def cache_bytes(graph, batch=8):
    step = graph.step
    return (step.cache_blocks * step.block_size or batch * step.capacity) * step.token_bytes


def test_the_cache_is_linear_if_a_full_batch_fits(size):
    assert chosen(size(LLAMA_8B, gpu=80)) == (32768, "linear")
    assert "32,768 tokens" in size.said and "fits in this GPU's 80.00 GB" in size.said


def test_otherwise_a_pool_takes_what_the_weights_leave(size):
    resolved = size(LLAMA_8B)
    assert chosen(resolved) == (32768, "paged") and "an assumed GPU of 24 GB" in size.said
    assert 20.5 * GB < resolved.main.weight_bytes + cache_bytes(resolved.main) < 21.6 * GB

    # The stored recipe gives the same engine on any machine.
    stored = {name: getattr(resolved.recipe, name) for name in ("kv_cache", "cache_memory")}
    assert size(LLAMA_8B, gpu=80, max_seq_len=32768, **stored).main.step == resolved.main.step


def test_the_context_is_as_long_as_one_request_can_have(size):
    resolved = size(LLAMA_8B, gpu=20)
    length, kind = chosen(resolved)
    assert kind == "paged" and 8192 < length < 16384
    assert 0 < cache_bytes(resolved.main) / LLAMA_8B_TOKEN_BYTES - length < 512


def test_a_linear_cache_that_is_asked_for_shortens_the_context(size):
    resolved = size(LLAMA_8B, kv_cache="linear")
    assert resolved.recipe.kv_cache == "linear" and 4096 <= resolved.recipe.max_seq_len < 5000
    assert resolved.main.weight_bytes + cache_bytes(resolved.main) < 21.6 * GB


def test_a_length_that_is_asked_for_is_kept(size):
    assert chosen(size(LLAMA_8B, max_seq_len=20000)) == (20000, "linear")
    assert "may need 16." in size.said
    resolved = size(LLAMA_8B, max_seq_len=20000, kv_cache="paged")
    assert resolved.recipe.max_seq_len == 20000 and 4.5 < resolved.recipe.cache_memory < 5.6


def test_the_options_of_a_pool_imply_one(size):
    resolved = size(LLAMA_1B, cache_memory=0.5)  # 32,768 bytes a token, so 15,258 tokens
    assert chosen(resolved) == (15104, "paged") and resolved.recipe.cache_memory == 0.5
    assert chosen(size(LLAMA_1B, TORCH_GPU, kv_dtype="int8")) == (32768, "paged")
    with pytest.raises(RedraftError, match="a request of 4096 tokens needs 0.14"):
        size(LLAMA_1B, cache_memory=0.001)


def test_a_model_for_a_larger_gpu_still_builds(size):
    assert chosen(size(LLAMA_70B)) == (4096, "linear") and "for lack of memory" in size.said
    assert chosen(size(LLAMA_70B, gpu=80, tp_size=4)) == (32768, "linear")


def test_a_plan_for_another_gpu_is_not_sized_by_this_one(size):
    assert chosen(size(LLAMA_8B, gpu=80, gpu_targets="sm_120")) == (32768, "paged")


def test_longrope_keeps_its_short_factors_unless_more_is_asked(size):
    assert chosen(size(PHI_3, gpu=80)) == (4096, "linear") and "rotary scaling" in size.said
    assert chosen(size(PHI_3, gpu=80, max_seq_len=4097)) == (4097, "linear")


def test_decomposed_attention_counts_its_scores(size):
    def bytes_with_scores(graph):  # in fp32, before and after the softmax
        return graph.weight_bytes + cache_bytes(graph) + 2048 * 16 * graph.step.capacity * 8

    fused, decomposed = size(GEMMA_2_9B, TORCH_GPU).main, size(GEMMA_2_9B).main
    assert 20 * GB < bytes_with_scores(decomposed) < 21.6 * GB < bytes_with_scores(fused)


def test_a_hybrid_counts_its_snapshots(size, monkeypatch):
    resolved = size(QWEN_3_5_9B, TORCH_GPU)
    monkeypatch.setattr("redraft.builder.resolve._snapshots", lambda recipe: 0)
    spared = cache_bytes(size(QWEN_3_5_9B, TORCH_GPU).main) - cache_bytes(resolved.main)
    state_bytes = 24 * 4 * (32 * 128 * 128 + 3 * 8192)  # the memories, and the convolutions' inputs
    assert chosen(resolved) == (32768, "paged")
    assert spared == pytest.approx(17 * state_bytes, rel=0.01)


def test_a_draft_models_linear_cache_counts(size):
    resolved = size(LLAMA_8B, draft=LLAMA_1B)
    graphs = (resolved.main, resolved.draft_model)
    assert resolved.draft_model.step.cache_blocks == 0
    assert 20 * GB < sum(graph.weight_bytes + cache_bytes(graph) for graph in graphs) < 21.6 * GB


def test_a_default_stops_at_a_draft_models_positions(size):
    draft = LLAMA_1B | {"max_position_embeddings": 8192}
    assert chosen(size(LLAMA_1B, draft=draft)) == (8192, "linear") and "drafter" in size.said
    assert size(LLAMA_1B, draft=draft, max_seq_len=9000).recipe.max_seq_len == 9000


@pytest.mark.parametrize(
    ("scaling", "length"), [(None, 256), ({"rope_type": "dynamic", "factor": 2.0}, 128)]
)
def test_a_head_limits_the_context_only_by_its_scaling(size, tmp_path, scaling, length):
    keys = shape("llama", tiny.VOCAB_SIZE, tiny.HIDDEN, 48, 1, 4, 2, 128, head_dim=8)
    keys |= {"draft_vocab_size": 100, "architectures": ["LlamaForCausalLMEagle3"]}
    head = Head().save(tmp_path / "head", keys | {"rope_scaling": scaling})
    model = tiny.SHAPE | {"model_type": "llama", "num_hidden_layers": 8}
    assert size(model, CPU, drafter=str(head)).recipe.max_seq_len == length


@pytest.mark.parametrize("batch", [64, 256])
def test_a_plan_stays_within_its_limits_and_reads_its_pool_in_place(size, batch):
    graph = size(LLAMA_1B, gpu=180, max_batch_size=batch, kv_cache="paged").main
    tensors = {
        t.description: t.elements for t in limits.largest_tensors(graph.step, graph.signature)
    }
    assert 0.99 < tensors["the mask over the pool"] / limits.MOST_ELEMENTS <= 1


def test_a_cpu_gives_half_of_what_the_weights_leave(size):
    assert chosen(size(LLAMA_1B, CPU)) == (32768, "linear")
    # The weights stay in 16 bits, and so take 16 GB.
    for host, replicas in ((48, 1), (96, 2)):
        resolved = size(LLAMA_8B, CPU._replace(replicas=replicas), host=host)
        assert chosen(resolved) == (32768, "paged") and 13 < resolved.recipe.cache_memory < 16
    assert chosen(size(LLAMA_8B, CPU, host=16)) == (2048, "linear")


@pytest.mark.parametrize(
    ("membership", "files", "found"),
    [
        ("0::/", {"memory.max": "4000\n"}, [4000]),
        ("0::/a/b", {"a/b/memory.max": "max\n", "a/memory.max": "7000\n"}, [7000]),
        ("5:cpu:/x\n4:memory:/docker/c\n0::/", {"memory/memory.limit_in_bytes": "9\n"}, [9]),
        ("0::/", {}, []),
    ],
)
def test_a_containers_limit_is_found(tmp_path, membership, files, found):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert backends.cgroup_memory_limits(tmp_path) == found


def test_the_hosts_memory_is_capped_by_it(monkeypatch):
    monkeypatch.setattr(backends, "cgroup_memory_limits", lambda: [2**63, 5000])
    assert backends.host_memory() == 5000

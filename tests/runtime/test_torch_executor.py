import pytest
import torch

from redraft import SamplingParams
from redraft.runtime.worker.executors.torch import compile_layers, compile_tree_logic
from tests.support import engines, families, reference, tiny


@pytest.mark.parametrize("quantize", [None, pytest.param("int8", marks=pytest.mark.slow)])
def test_the_layers_compile_whole_and_share_their_code(tmp_path, quantize):
    model, graphs = tiny.random_model("qwen3", num_hidden_layers=4, head_dim=16), []
    prompts, params = tiny.random_prompts([5, 20]), SamplingParams(max_tokens=20, ignore_eos=True)
    with engines.engine_for(model, tmp_path, "torch", quantize=quantize) as engine:
        expected = [result.token_ids for result in engine.generate(prompts, params)]
        torch.compiler.reset()
        step = engines.executor_of(engine).step
        compile_layers(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        assert [result.token_ids for result in engine.generate(prompts, params)] == expected
    assert quantize or expected == [reference.greedy(model, prompt, 20) for prompt in prompts]
    assert 2 <= len(graphs) <= 10


@pytest.mark.slow
def test_a_hybrid_does_not_compile_anew_for_each_length_of_prompt(tmp_path):
    model, graphs = families.random_model("qwen3_5_text"), []
    params = SamplingParams(max_tokens=1)
    with engines.engine_for(model, tmp_path, "torch", "none") as engine:
        torch.compiler.reset()
        step = engines.executor_of(engine).step
        compile_layers(step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        # torch compiles for the first sizes, for any size, and for each axis at a size of 1.
        for seed, lengths in enumerate([[3], [4], [18], [3, 4], [2, 6, 7], [1, 1]], start=1):
            engine.generate(tiny.random_prompts(lengths, seed), params)
        compiled = len(graphs)
        prompts = tiny.random_prompts([5, 9, 17, 33])
        found = [result.token_ids for result in engine.generate(prompts, params)]
    assert len(graphs) == compiled and found == [reference.greedy(model, p, 1) for p in prompts]


@pytest.mark.slow
def test_the_tree_logic_and_the_drafter_compile_whole(model, tmp_path):
    prompts, graphs = tiny.random_prompts([5, 20, 9]), []
    params = SamplingParams(max_tokens=20, ignore_eos=True, tree_size=engines.MAX_NODES)
    with engines.engine_for(model, tmp_path, "torch") as engine:
        expected = [(done.token_ids, done.stats.steps) for done in engine.generate(prompts, params)]
        torch.compiler.reset()
        step = engines.executor_of(engine).step
        compile_tree_logic(step, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
        found = [(done.token_ids, done.stats.steps) for done in engine.generate(prompts, params)]
    assert found == expected and 4 <= len(graphs) <= 16

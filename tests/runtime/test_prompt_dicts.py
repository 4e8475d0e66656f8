"""Prompts as dicts, `tokenize`, and streams for asyncio."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest

import redraft
from redraft import SamplingParams
from redraft.errors import EngineError, GenerationError, PromptError
from tests.support import agents, engines, tiny
from tests.support.text import say

ASK = [say("user", "a")]
LONG = SamplingParams(max_tokens=20, ignore_eos=True, temperature=2, seed=1)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with agents.agent(tmp_path_factory.mktemp("agent")) as engine:
        yield engine


def test_a_dict_gives_the_template_its_options(agent):
    tools = agents.as_tools(agents.WEATHER)
    theirs = engines.core_of(agent).tokenizer._inner
    prompts = [
        {"messages": ASK, "tools": tools},
        {"messages": ASK, "chat_template_kwargs": {"enable_thinking": True}},
        {"messages": [*ASK, say("assistant", "Sunny")], "continue_final_message": True},
        {"prompt": "!", "tools": None},
        {"prompt": [ord("!")]},
    ]
    call, thought, *others = (done.text for done in agent.generate(prompts))
    assert call.startswith("<tool_call>") and thought.startswith("<think>")
    assert others == [" today.", "Sunny today.", "Sunny today."]
    expected = theirs.apply_chat_template(ASK, tools, add_generation_prompt=True, return_dict=False)
    assert agent.tokenize(prompts[0]) == expected
    assert len(agent.tokenize("a" * 999)) == 999 > agent.max_seq_len == 256


def test_a_salt_keeps_a_prefix_apart(agent):
    prompts = [{"prompt": "b" * 20 + "!", "cache_salt": salt} for salt in ("x", "y", "x")]
    assert [agent.generate(prompt)[0].stats.cached_tokens for prompt in prompts] == [0, 0, 16]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({}, "either prompt or messages"),
        ({"prompt": "a", "messages": ASK}, "either prompt or messages"),
        ({"prompt_embeds": [[0.0]]}, r"of shape \[tokens, 64\]"),
        ({"images": []}, "'images', which redraft does not support"),
        ({"prompt": ASK}, "Give a chat as messages"),
        ({"messages": "a"}, "messages must be a list"),
        ({"prompt": "a", "tools": [{}]}, "tools is for the chat template"),
        ({"prompt": "a", "cache_salt": 1}, "cache_salt must be a string"),
        ({"messages": ASK, "tools": [len]}, r"tools\[0\] must be a dict"),
        ({"messages": ASK, "tools": [{"a": "b" * 5_000_000}]}, "4,000,000 characters"),
        ({"messages": ASK, "chat_template_kwargs": {"content": 1}}, "'content', .* never reads"),
        ({"messages": ASK, "chat_template_kwargs": {"chat_template": "a"}}, "cannot set"),
        ({"messages": ASK, "continue_final_message": True}, "role is assistant"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_dict_is_refused(agent, prompt, cause):
    with pytest.raises(PromptError, match=cause):
        agent.generate([prompt])


async def tokens_of(engine, prompt, params=LONG):
    return [token async for chunk in engine.astream(prompt, params) for token in chunk.token_ids]


def test_many_async_streams_share_the_batch_with_a_thread(agent):
    prompts = tiny.random_prompts([3] * 12)
    expected = [done.token_ids for done in agent.generate(prompts, LONG)]

    async def all_at_once():
        return await asyncio.gather(*(tokens_of(agent, prompt) for prompt in prompts))

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(agent.generate, prompts[:2], LONG)
        assert asyncio.run(all_at_once()) == expected
    assert [done.token_ids for done in beside.result()] == expected[:2]


def test_a_cancelled_stream_frees_its_slot_and_spares_the_others(agent):
    async def endless(begun):
        async with aclosing(agent.astream("a", SamplingParams(ignore_eos=True))) as chunks:
            async for _ in chunks:
                begun.set()

    async def cancel_one():
        doomed = asyncio.create_task(endless(begun := asyncio.Event()))
        other = asyncio.create_task(tokens_of(agent, "b"))
        await begun.wait()
        doomed.cancel()
        return await other

    assert asyncio.run(cancel_one()) == agent.generate("b", LONG)[0].token_ids
    assert engines.core_of(agent).stats().running == 1


def test_an_async_stream_raises_as_stream_does(agent):
    with pytest.raises(GenerationError, match="logits processor"):
        asyncio.run(tokens_of(agent, "a", SamplingParams(logits_processors=[lambda *_: 1 / 0])))

    async def close_early(engine):
        async for _ in engine.astream("a", LONG):
            engine.close()

    with pytest.raises(EngineError, match="closed"):
        asyncio.run(close_early(redraft.Engine(agent._folder)))

"""From a template alone to a parsed answer: the check of docs/tools.md, on small templates."""

import json
from itertools import pairwise

import pytest
from tokenizers import AddedToken

from benchmarks.chat_templates import FORECAST, QUESTION, Trial
from redraft import SamplingParams
from redraft.checkpoints.tokenization.call_formats import Call
from redraft.errors import OptionError
from redraft.progress import Reporter
from redraft.server.model import load_model
from redraft.server.options import ServeOptions
from redraft.server.protocol.formats import ConstraintSpec
from tests.support import agents, engines, tiny
from tests.support.server import NAME, serving
from tests.support.text import CHATML, say, with_template


def without_cue(template):
    """The small templates end a prompt with a cue for a model that recites. These have no model."""
    history = template.partition("{% if add_generation_prompt %}")[0]
    return history.replace("<end>", "</s>") + "<turn>a:"


_NO_CALLS = without_cue(agents.template(""))
TEMPLATES = {
    **{name: without_cue(template) for name, template in agents.TEMPLATES.items()},
    "openai": agents.HARMONY,
    # These describe a format, and never write a call, as SmolLM3's and Granite 3's do.
    "hermes, as text": 'Use <tool_call>{"arguments": ...}</tool_call>' + _NO_CALLS,
    "granite, as text": "Use <|tool_call|>" + _NO_CALLS,
    # As DeepSeek's, it writes calls and has no place for tools.
    "deepseek_v31, unlisted": without_cue(agents.TEMPLATES["deepseek_v31"]).replace("tools", "x"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_a_thought_and_a_round_trip(name):
    trial = Trial(TEMPLATES[name])
    assert trial.check_chat() == "Yes"
    assert trial.check_thought().startswith("`<")
    assert trial.check_tools() == f"`{name.partition(',')[0]}`"


@pytest.mark.parametrize("name", TEMPLATES)
def test_users_text_stays_text(name):
    trial = Trial(TEMPLATES[name])
    tags = trial.tokenizer.special_tokens

    def tags_in_prompt(text):
        call = {"id": "1", "function": {"name": "forecast", "arguments": json.dumps({"a": text})}}
        messages = [
            say("user", text),
            say("assistant", "", tool_calls=[call]),
            say("tool", text, tool_call_id="1"),
        ]
        tool = FORECAST.model_copy(update={"description": text})
        tokens = trial.prepare(messages, tools=[tool]).prompt.tokens
        return [tags[token] for token in tokens if token in tags]

    assert tags_in_prompt(" ".join(tags.values())) == tags_in_prompt("a")


def test_a_tag_in_the_answers_schema_stays_text(tmp_path):
    trial = Trial(TEMPLATES["hermes"])
    trial.tokenizer, _ = with_template(tmp_path, TEMPLATES["hermes"], ["<tag>", "[TAG]"])
    trial.manifest.vocab_size = trial.tokenizer.size
    schema = {"enum": ["<tag>"], "title": "<[TAG]>"}
    constraint = ConstraintSpec("response_format", "json_schema", schema)
    prompt = trial.prompt([QUESTION], tools=[FORECAST], constraint=constraint)
    assert "<tag>" not in prompt and "[TAG]" not in prompt
    assert json.JSONDecoder().raw_decode(prompt.partition("schema:\n")[2])[0] == schema


@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_xml", "granite", "mistral_v3", "gemma4", "deepseek_v31"]
)
def test_a_call_ends_a_thought_and_a_mention_of_its_tag_does_not(name):
    trial = Trial(TEMPLATES[name])
    tool_format = trial.tokenizer.tool_format
    thought = f"Shall I write {tool_format.opener} here?"
    call = tool_format.write([Call("forecast", {"city": "Oslo", "days": 3})])
    prepared = trial.prepare([QUESTION], tools=[FORECAST], tool_choice="required")
    for text in (f"<think>{thought}</think>{call}", f"<think>{thought}{call}"):
        assert trial.parse(prepared, text)[0][:2] == [("reasoning", thought), ("call", "forecast")]
        assert trial.allows(prepared, text)


def test_harmony_constrains_only_the_final_message():
    trial = Trial(agents.HARMONY)
    thought = "<|channel|>analysis<|message|>Clouds.<|end|><|start|>assistant"
    final = "<|channel|>final<|message|>"
    call = '<|channel|>commentary to=functions.forecast <|constrain|>json<|message|>{"a": 1}'
    seven = ConstraintSpec("response_format", "json_schema", {"const": 7})
    for tools in ([], [FORECAST]):
        prepared = trial.prepare([QUESTION], constraint=seven, tools=tools)
        for start in ("", thought):
            assert trial.allows(prepared, f"{start}{final}7")
            assert trial.allows(prepared, start + call) == bool(tools)
            for wrong in ("", "7", final, f"{final}8"):
                assert not trial.allows(prepared, start + wrong)


def test_harmonys_thinking_cannot_be_turned_off():
    trial = Trial("{{ reasoning_effort }}" + agents.HARMONY)
    assert trial.prompt([QUESTION], effort="low").startswith("low")
    with pytest.raises(OptionError, match="reasoning_effort cannot turn the thought off"):
        trial.prepare([QUESTION], effort="none")


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """An engine that recites a thought and an answer in harmony."""
    folder = tmp_path_factory.mktemp("harmony")
    tokenizer = tiny.byte_tokenizer(agents.HARMONY + "!")
    tokenizer.add_tokens([AddedToken(tag, special=True) for tag in agents.HARMONY_TAGS])
    # It cannot recite a token twice, so the second header is one plain token.
    answer = "assistant<|channel|>final<|message|>Yes."
    script = ["!", "<|channel|>", "analysis", "<|message|>", "Clouds.", "<|end|>", "<|start|>"]
    tokenizer.add_tokens(["analysis", "Clouds.", answer])
    successors = pairwise(tokenizer.convert_tokens_to_ids([*script, answer, "<end>"]))
    model = tiny.save(tiny.reciting_model(successors), folder / "model", tokenizer=False)
    tokenizer.save_pretrained(model)
    return engines.build(model, folder / "engine", "torch", "ngram", max_seq_len=256)


def test_harmony_through_the_engine(gpt_oss):
    with engines.open_engine(gpt_oss, "torch") as engine:
        (plain,) = engine.generate([[QUESTION]], SamplingParams(max_tokens=20))
        assert plain.text.startswith("<|channel|>analysis<|message|>Clouds.<|end|>")
        for reply, answer in ((plain.text, "Yes."), (plain.text[:34], "")):
            whole, bare = ([QUESTION, say("assistant", text), QUESTION] for text in (reply, answer))
            assert engine.tokenize(whole) == engine.tokenize(bare)
        with serving(engine) as server:

            def ask(messages=(QUESTION,), **fields):
                body = {"model": NAME, "messages": messages, "temperature": 0, **fields}
                return server.http.post("/v1/chat/completions", json=body).json()["choices"][0]

            assert ask()["message"].items() >= {"reasoning": "Clouds.", "content": "Yes."}.items()
            chosen = ask(structured_outputs={"choice": ["No"]})["message"]
            assert (chosen["reasoning"], chosen["content"]) == ("Clouds.", "No")
            called = ask(tools=agents.as_tools(agents.CLOCK), tool_choice="required")
            (call,) = called["message"]["tool_calls"]
            assert call["function"] == {"name": "clock", "arguments": "{}"}
            assert called["finish_reason"] == "tool_calls"
            assert called["message"]["reasoning"] == "Clouds."
            begun = [QUESTION, say("assistant", "Well")]
            more = ask(begun, continue_final_message=True, structured_outputs={"regex": "Well, no"})
            assert more["message"]["content"] == ", no"


def test_the_flags_overrule_the_template(gpt_oss):
    def tokenizer_with(**options):
        model = load_model(gpt_oss, ServeOptions(**options), Reporter())
        model.core.close()
        return model.tokenizer

    named = tokenizer_with(
        chat_template=CHATML, tool_call_parser="qwen3_coder", reasoning_parser="mistral"
    )
    assert (named.tool_format.syntax, named.thought_format.opener) == ("xml", "[THINK]")
    nemo = agents.TEMPLATES["mistral_tekken"]
    named = tokenizer_with(chat_template=nemo, tool_call_parser="mistral", reasoning_parser="none")
    assert (named.tool_format.start, named.thought_format) == ("[", None)
    with pytest.raises(OptionError, match="Harmony is one format"):
        tokenizer_with(tool_call_parser="hermes")
    with pytest.raises(OptionError, match="--reasoning-parser is 'qwen'. Give one of .*qwen3"):
        ServeOptions(reasoning_parser="qwen")


def test_a_named_format_gives_tools_to_a_template_that_has_none():
    trial = Trial(CHATML.replace("<end>", "</s>"))
    assert trial.check_tools() == "None of its own"
    trial.tokenizer.use_formats(tool_call_parser="hermes", reasoning_parser=None)
    assert trial.check_tools() == "`hermes`"
    assert FORECAST.description in trial.prompt([QUESTION], tools=[FORECAST])

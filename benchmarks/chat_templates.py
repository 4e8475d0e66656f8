"""Try a plain chat, a thought and a tool round trip against each chat template in a folder.

    python -m benchmarks.chat_templates FOLDER

It needs no model. A template gets a tokenizer of bytes, in which its tags are special tokens. What
the model would write for a call is cut from the template's own rendering of that call, and goes
through the server's grammar and parser a token at a time. It prints the table of docs/tools.md.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import tokenizers
import transformers

from redraft import RedraftError, SamplingParams
from redraft.checkpoints.tokenization.call_formats import FORMATS
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import ConstraintError
from redraft.runtime.inputs.prompts import request_for
from redraft.runtime.thinking import Phase
from redraft.server.parsers.answer_parser import AnswerParser
from redraft.server.protocol.bodies import TemplateFields
from redraft.server.protocol.tools import Function
from redraft.server.routes.chat_prompt import ChatInput, prepare_chat

TAG = re.compile(
    r"<[|\uff5c][^\s<>]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_\w+)>|<\w+_of_\w+>"
)
TURN_ENDS = re.compile(
    r"</s>|<\|(?:im_end|eot_id|eom_id|end_of_text|call|tool_response)\|?>|<.end.of.sentence.>"
)

FORECAST = Function(
    name="forecast",
    description="The weather to come.",
    parameters={
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where."},
            "code": {"type": "string", "description": "Its postcode."},
            "days": {"type": "integer", "description": "How many."},
            "hourly": {"type": "boolean", "description": "In detail."},
            "kinds": {"type": "array", "items": {"type": "string"}, "description": "Of what."},
        },
        "required": ["city", "days"],
    },
)
ARGUMENTS = {
    "city": ' Troms\u00f8 <b>"&"</b>\n',
    "code": "9008",
    "days": 3,
    "hourly": True,
    "kinds": ["rain", "7"],
}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def call(call_id, arguments):
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": "forecast", "arguments": text}}


def result(call_id, text):
    return say("tool", text, tool_call_id=call_id)


QUESTION = say("user", "Rain?")
# Histories as other servers and clients write them. Each word that begins with "kept" must reach
# the model.
CHATS = {
    "two system messages": [say("system", "keptA"), say("system", "keptB"), QUESTION],
    "a developer message": [say("system", "keptA"), say("developer", "keptB"), QUESTION],
    "a late system message": [
        QUESTION,
        say("assistant", "keptA"),
        say("system", "keptB"),
        QUESTION,
    ],
    "two questions": [say("user", "keptA"), say("user", "keptB")],
    "two answers": [QUESTION, say("assistant", "keptA"), say("assistant", "keptB"), QUESTION],
    "a greeting": [say("assistant", "keptA"), say("user", "keptB")],
    "an empty answer": [say("user", "keptA"), say("assistant", ""), say("user", "keptB")],
}
CHATS_WITH_CALLS = {
    "a system message and a long id": [
        say("system", "keptA"),
        QUESTION,
        say("assistant", None, tool_calls=[call("call_0123456789abcdef", {"city": "keptB"})]),
        result("call_0123456789abcdef", "keptC"),
    ],
    "two calls at once": [
        QUESTION,
        say(
            "assistant",
            None,
            tool_calls=[call("1", {"city": "keptA"}), call("2", {"city": "keptB"})],
        ),
        result("2", "keptD"),
        result("1", "keptC"),
    ],
    "a question after a result": [
        QUESTION,
        say("assistant", "Let me see.", reasoning="Hm.", tool_calls=[call("1", {"city": "keptA"})]),
        result("1", "keptB"),
        say("user", "keptC"),
    ],
    "a call that was cut short": [
        QUESTION,
        say("assistant", None, tool_calls=[call("1", '{"city": "keptA')]),
        result("1", "keptB"),
    ],
}


class Mismatch(Exception):
    pass


def expect(found, expected):
    if found != expected:
        raise Mismatch(f"{found!r} in the place of {expected!r}")


def shared_length(first, second):
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def byte_tokenizer(template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {letter: token for token, letter in enumerate(alphabet)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.add_special_tokens(sorted(set(TAG.findall(template))))
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    return Tokenizer(Path(), wrapped)


class Trial:
    """The server's path from a chat to a prompt, and from an answer's tokens to a message."""

    def __init__(self, template):
        self.tokenizer = byte_tokenizer(template)
        self.manifest = SimpleNamespace(
            max_seq_len=100_000,
            vocab_size=self.tokenizer.size,
            end_tokens=[self.tokenizer.end_token],
        )

    def prepare(self, messages, **fields):
        return prepare_chat(ChatInput(messages, TemplateFields(), **fields), self)

    def prompt(self, messages, **fields):
        tokens = self.prepare(messages, **fields).prompt.tokens
        return self.tokenizer.decode(tokens, with_special=True)

    def parse(self, prepared, text):
        """Return the deltas and the finish reason. Special tokens are hidden, as by the engine."""
        spec = prepared.answer_spec
        hidden = self.tokenizer.special_tokens.keys() - spec.marker_tokens(self.tokenizer)
        tokens = [token for token in self.encode(text) if token not in hidden]
        shown = self.tokenizer.decode(tokens, with_special=True)
        chunks = [SimpleNamespace(text=letter, finish_reason=None) for letter in shown]
        parser = AnswerParser(spec)
        deltas = parser.read([*chunks, SimpleNamespace(text="", finish_reason="stop")])
        return deltas, parser.finish_reason

    def constraint(self, prepared):
        spec = prepared.constraint
        params = SamplingParams(**{spec.sampling_field: spec.value})
        request = request_for(
            prepared.prompt, params, self.manifest, self.tokenizer, json_rules=spec.json_rules
        )
        return request.constraint

    def allows(self, prepared, text):
        """Whether each mask of the request's constraint allows the next token of `text`."""
        state = self.constraint(prepared)
        try:
            for token in [*self.encode(text), self.tokenizer.end_token]:
                if not state.mask()[token // 8] & 1 << token % 8:
                    return False
                state = state.take(token)
        except ConstraintError:
            return False
        return True

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def thinking_fields(self):
        """Return what turns the model's thinking on, if its template has a switch."""
        try:
            self.prepare([QUESTION], effort="medium")
        except RedraftError:
            return {}
        return {"effort": "medium"}

    def expect_whole(self, chats, **fields):
        for name, messages in chats.items():
            try:
                prompt = self.prompt(messages, **fields)
            except RedraftError as refusal:
                raise Mismatch(f"{name}: {refusal}") from None
            lost = set(re.findall(r"kept\w", str(messages))) - set(re.findall(r"kept\w", prompt))
            if lost:
                raise Mismatch(f"{name}: {min(lost)} is lost")

    def check_chat(self):
        self.expect_whole(CHATS)
        prepared = self.prepare([QUESTION])
        thinking = prepared.answer_spec.thinking
        closer = thinking.closer if thinking.phase is Phase.THINKING else ""
        deltas, _ = self.parse(prepared, f"{closer}{thinking.answer_header}Yes.")
        expect(deltas, [("content", "Yes.")])
        return "Yes"

    def check_thought(self):
        prepared = self.prepare([QUESTION], **self.thinking_fields())
        thinking = prepared.answer_spec.thinking
        if thinking.phase is Phase.ANSWERING:
            return "None of its own"
        opener = "" if thinking.phase is Phase.THINKING else thinking.opener
        answer = "Yes.".join(thinking.answer_tags or (thinking.answer_header, ""))
        text = f"{opener}Clouds.{thinking.closer}{thinking.next_message}{answer}"
        expect(self.parse(prepared, text)[0], [("reasoning", "Clouds."), ("content", "Yes.")])
        # `redraft run` and Python's callers give a reply back as it came, with its thought.
        reply = say("assistant", text.replace("Yes.", "keptA"))
        self.expect_whole({"a whole reply": [QUESTION, reply, QUESTION]})
        return f"`{thinking.opener}`"

    def check_tools(self):
        tool_format = self.tokenizer.tool_format
        if tool_format is None:
            shows_tools = self.tokenizer.template_reads("tools", with_tools=True)
            return "An unknown format" if shows_tools else "None of its own"
        fields = {"tools": [FORECAST], **self.thinking_fields()}
        self.expect_whole(CHATS | CHATS_WITH_CALLS, **fields)

        prepared = self.prepare([QUESTION], **fields)
        text = self.call_as_written(prepared, fields)
        deltas, finish_reason = self.parse(prepared, text)
        thought = [("reasoning", "Clouds.")] if "Clouds." in text else []
        expect(deltas[:-1], [*thought, ("call", "forecast")])
        expect((json.loads(deltas[-1].text), finish_reason), (ARGUMENTS, "tool_calls"))

        forced = self.prepare([QUESTION], tool_choice="required", **fields)
        if not self.allows(forced, text):
            raise Mismatch(f"the grammar forbids {text!r}")
        if self.allows(forced, text.replace("days", "daze")):
            raise Mismatch("the grammar allows a wrong key")
        return next(f"`{name}`" for name, known in FORMATS.items() if known == tool_format)

    def call_as_written(self, prepared, fields):
        """Return what the template adds to the prompt for a message with a call."""
        thinking = prepared.answer_spec.thinking
        thought = {} if thinking.phase is Phase.ANSWERING else {"reasoning": "Clouds."}
        made = say("assistant", "", tool_calls=[call("abc123XYZ", ARGUMENTS)], **thought)
        before = prepared.prompt.tokens
        after = self.prepare([QUESTION, made, result("abc123XYZ", "Snow")], **fields).prompt.tokens
        added = self.tokenizer.decode(after[shared_length(before, after) :], with_special=True)
        expect("Snow" in added, True)
        text = TURN_ENDS.split(added)[0].strip("\n")
        # Some templates open a thought for the model, and show none in a history.
        is_unclosed = thinking.phase is Phase.THINKING and thinking.closer not in text
        return thinking.closer + text if is_unclosed else text


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="It holds a .jinja file for each template.")
    paths = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not paths:
        parser.error("the folder has no .jinja file")

    print("| Template | Chat | Thought | Tools |\n|---|---|---|---|")
    has_failed = False
    for path in paths:
        trial = Trial(path.read_text(encoding="utf-8-sig"))
        cells = []
        for check in (trial.check_chat, trial.check_thought, trial.check_tools):
            try:
                cells.append(check())
            except (Mismatch, RedraftError, json.JSONDecodeError) as fault:
                cells.append(f"FAILS: {fault}")
                has_failed = True
        escaped = [cell.replace("|", "\\|") for cell in cells]
        print(f"| {' | '.join([path.stem, *escaped])} |", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()

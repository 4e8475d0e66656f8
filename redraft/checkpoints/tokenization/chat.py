"""A model's chat template: from messages to text and to ids, with no message lost or forged."""

import inspect
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import jinja2

from redraft.checkpoints.tokenization.control_tokens import ControlTokens, Message
from redraft.checkpoints.tokenization.template_clock import OutOfTime, time_limit
from redraft.errors import PromptError

MAX_TEMPLATE_SECONDS = 5
_ROLES = ("system", "user", "assistant", "user")
_TAG = "7040593861"  # stands for a message's content, with the message's index after it
_LONGEST_REASON = 500


class ChatOptions(NamedTuple):
    """What a template reads besides the messages."""

    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = {}  # chat_template_kwargs
    continues: bool = False  # the last message is the assistant's, and is left open


PLAIN_CHAT = ChatOptions()


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._knows_developer = bool(re.search("['\"]developer['\"]", str(tokenizer.chat_template)))

    def reads(self, variable: str, *, with_tools: bool = False) -> bool:
        source = self._tokenizer.chat_template or ""
        if isinstance(source, Mapping):  # transformers chooses among them in the same way
            source = (with_tools and source.get("tool_use")) or source.get("default", "")
        return variable in _names_in(source)

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The conversation as the model reads it, up to the opening of its reply."""
        self._check_options(messages, options)
        text = self._apply(messages, options)
        self._check_none_is_dropped(messages, options)
        return text

    def check_calls_are_shown(self, messages: Sequence[Message], options: ChatOptions) -> None:
        """Some templates leave out old calls by design, so one call that is shown is enough."""
        if not any(message.get("tool_calls") for message in messages):
            return
        tagged = [
            {**message, "tool_calls": [_renamed(call, _TAG) for call in message["tool_calls"]]}
            if message.get("tool_calls")
            else message
            for message in messages
        ]
        if _TAG not in self._apply(tagged, options):
            raise PromptError(
                "The model's chat template would leave out the earlier calls of tools. Move them "
                "into the messages' text, or use a template that shows them (redraft serve "
                "--chat-template FILE)."
            )

    def encode_as_text(
        self, messages: Sequence[Message], options: ChatOptions, text: str
    ) -> list[int] | None:
        """The ids of `text`, which `messages` rendered to, with the control tokens that they spell
        read as text. None if it has none of theirs, so that the tokenizer can read it as it is."""
        controls, data = self._controls, [list(options.tools), options.variables]
        try:
            hidden = [controls.hide(message) for message in messages]
            tools, variables = controls.hide_in_data(data)
        except RecursionError:
            raise PromptError("A message or a tool is nested too deeply. Flatten it.") from None
        if hidden == messages and [tools, variables] == data:
            return None
        guarded = self._apply(hidden, ChatOptions(tools, variables, options.continues))
        # The template may have taken them out itself, as some do with a past turn's reasoning.
        return None if controls.find(guarded) == controls.find(text) else controls.encode(guarded)

    def _check_options(self, messages: Sequence[Message], options: ChatOptions) -> None:
        if options.continues and messages[-1]["role"] != "assistant":
            raise PromptError(
                "continue_final_message needs a last message whose role is assistant. Add one."
            )
        if options.tools and not self.reads("tools", with_tools=True):
            raise _tools_dropped("the tools")
        for name in options.variables:
            has = f"chat_template_kwargs has {reprlib.repr(name)}"
            if name in self._reserved:
                raise PromptError(f"{has}, which a prompt cannot set in this way. Drop it.")
            if not self.reads(name, with_tools=bool(options.tools)):
                raise PromptError(f"{has}, which the model's chat template never reads. Drop it.")

    def _apply(
        self, messages: Sequence[Message], options: ChatOptions, *, opens_reply: bool = True
    ) -> str:
        turns = [dict(message) for message in messages]
        for turn in turns:
            if turn["role"] == "developer" and not self._knows_developer:
                turn["role"] = "system"
        try:
            with time_limit(MAX_TEMPLATE_SECONDS):
                return self._tokenizer.apply_chat_template(
                    turns,
                    tools=list(options.tools) or None,
                    tokenize=False,
                    add_generation_prompt=opens_reply and not options.continues,
                    continue_final_message=options.continues,
                    **options.variables,
                )
        except OutOfTime:
            raise PromptError(
                f"The model's chat template took over {MAX_TEMPLATE_SECONDS} s. Send fewer "
                "messages or tools, or use another template."
            ) from None
        except Exception as cause:  # a template is a program, and can fail in any way
            reason = str(cause)[:_LONGEST_REASON]
            if type(cause) is jinja2.TemplateError:  # its own call of raise_exception
                message = f"The model's chat template refuses these messages: {reason}"
            else:
                message = (
                    f"The model's chat template fails ({type(cause).__name__}: {reason}). Pass the "
                    "prompt as a string (--raw), or correct the checkpoint's template and rebuild."
                )
            raise PromptError(message) from cause

    def _check_none_is_dropped(self, messages: Sequence[Message], options: ChatOptions) -> None:
        """Many templates skip a role that they do not know, or a second system message."""
        tags = {
            index: f"{_TAG}{index:09}"
            for index, message in enumerate(messages)
            # Some leave out what is said beside a call of a tool, by design.
            if message["content"].strip() and not message.get("tool_calls")
        }
        tagged = [{**m, "content": tags.get(i, m["content"])} for i, m in enumerate(messages)]
        names = [f"{_TAG}{len(messages) + index:09}" for index in range(len(options.tools))]
        renamed = options._replace(tools=[*map(_renamed, options.tools, names)])
        try:
            shown = set(re.findall(rf"{_TAG}\d{{9}}", self._apply(tagged, renamed)))
        except PromptError:  # it demands something of the content, so it reads it
            return
        for index, name in enumerate(names):
            if name not in shown:
                raise _tools_dropped(f"tools[{index}]")
        for index, tag in tags.items():
            if tag not in shown:
                raise PromptError(
                    f"The model's chat template would leave out messages[{index}], whose role is "
                    f"{reprlib.repr(messages[index]['role'])}. Move its text into another message, "
                    "or pass the prompt as a string (--raw)."
                )

    @cached_property
    def _reserved(self) -> set[str]:
        """transformers would take these for its own arguments, or sets them for the template."""
        from transformers import PreTrainedTokenizerBase

        arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
        return {"messages", *arguments, *self._tokenizer.special_tokens_map}

    @cached_property
    def _controls(self) -> ControlTokens:
        # DeepSeek's token for a user's turn is not marked as special. Nor is Qwen's <tool_call>,
        # but that frames no turn, and a system message that explains it means the token.
        frames = ""
        for roles in (_ROLES, _ROLES[1:], _ROLES[1:2]):
            with suppress(PromptError):
                turns = [{"role": role, "content": "a"} for role in roles]
                frames += self._apply(turns, PLAIN_CHAT, opens_reply=False)
        tags = {
            id_: token.content
            for id_, token in self._tokenizer.added_tokens_decoder.items()
            if re.fullmatch(r"[<\[].+[>\]]", token.content)
        }
        markers = [id_ for id_, spelling in tags.items() if spelling in frames]
        return ControlTokens(self._tokenizer, markers, tags)


@lru_cache(maxsize=8)
def _names_in(source: str) -> frozenset[str]:
    """Its names, less the attributes. Only a lexer will do: transformers adds tags to Jinja."""
    try:
        words = [word for word in jinja2.Environment().lex(source) if word[1] != "whitespace"]
    except jinja2.TemplateSyntaxError:  # which rendering reports
        return frozenset()
    pairs = pairwise(words)
    return frozenset(
        name for (*_, last), (_, kind, name) in pairs if kind == "name" and last != "."
    )


def _renamed(tool: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    if isinstance(function := tool.get("function"), Mapping):
        return {**tool, "function": {**function, "name": name}}
    return {**tool, "name": name}


def _tools_dropped(which: str) -> PromptError:
    return PromptError(
        f"tools cannot be used: the model's chat template would leave out {which}. Use a model "
        "that calls tools, or a template that shows them (redraft serve --chat-template FILE)."
    )

"""A model's chat template: from messages to text and to ids, with no message lost or forged."""

import inspect
import re
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import jinja2

from redraft.checkpoints.tokenization.call_formats import (
    FORMATS,
    Call,
    ToolFormat,
    as_json,
    format_asked_for,
    format_of,
)
from redraft.checkpoints.tokenization.control_tokens import ControlTokens, Message
from redraft.checkpoints.tokenization.history import History, add_to_system_prompt
from redraft.checkpoints.tokenization.quirks import SAMPLE_CALL, SAMPLE_TOOL, HistoryAdapter
from redraft.checkpoints.tokenization.template_clock import OutOfTime, time_limit
from redraft.checkpoints.tokenization.thought_formats import ThoughtFormat
from redraft.checkpoints.tokenization.tool_defaults import (
    Tool,
    needs_text_defaults,
    with_text_defaults,
)
from redraft.errors import PromptError

MAX_TEMPLATE_SECONDS = 5
# Chats that show how a template frames its turns. Some templates refuse the longer ones.
_SAMPLE_CHATS = (("system", "user", "assistant", "user"), ("user", "assistant", "user"), ("user",))
# This takes the place of a text or a name, to see whether the template writes it.
_PROBE = "7040593861"
_LONGEST_REASON = 500
_EXAMPLE_CALL = Call("tool_name", {"parameter_name": "value"})


class ChatOptions(NamedTuple):
    """What a template reads besides the messages."""

    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = {}  # chat_template_kwargs
    continues: bool = False  # the last message is the assistant's, and is left open


PLAIN_CHAT = ChatOptions()


class _TooSlow(PromptError):
    pass


class ChatTemplate:
    """Runs a tokenizer's chat template, and refuses what the template would silently drop."""

    def __init__(
        self,
        tokenizer: Any,
        thought_format: ThoughtFormat | None,
        named_formats: Sequence[ToolFormat] = (),  # by the user, who overrules the template
    ) -> None:
        self._tokenizer = tokenizer
        self._thought_format = thought_format
        self._named_formats = named_formats
        self._adapters: dict[bool, HistoryAdapter] = {}  # with tools, and without
        self._knows_developer = bool(re.search("['\"]developer['\"]", str(tokenizer.chat_template)))

    @cached_property
    def tool_format(self) -> ToolFormat | None:
        """The format in which a history shows calls, since the model writes its own in that."""
        text = self._adapter(with_tools=self._takes_tools).sample_call_text()
        shown = format_of(SAMPLE_CALL, text, self._named_formats or FORMATS.values())
        return shown or next(iter(self._named_formats), None)

    def reads(self, variable: str, *, with_tools: bool = False) -> bool:
        """Whether the template's source uses this variable."""
        source = self._tokenizer.chat_template or ""
        if isinstance(source, Mapping):  # of several templates, chosen as transformers does
            name = "tool_use" if with_tools and source.get("tool_use") else "default"
            source = source.get(name, "")
        return variable in _names_in(source)

    def render(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """The conversation as the model reads it, up to the opening of its reply."""
        self._check_options(messages, options)
        text = self._apply(messages, options)
        self._check_none_is_dropped(messages, options)
        return text

    def check_calls_are_shown(self, messages: Sequence[Message], options: ChatOptions) -> None:
        """Require the template to write the messages' tool calls.

        Some templates leave out old calls by design, so one call that is shown is enough.
        """
        if not any(message.get("tool_calls") for message in messages):
            return
        probed = [dict(message) for message in messages]
        for message in probed:
            if message.get("tool_calls"):
                message["tool_calls"] = [_renamed(call, _PROBE) for call in message["tool_calls"]]
        if _PROBE not in self._apply(probed, options):
            raise PromptError(
                "The model's chat template would leave out the earlier calls of tools. Move them "
                "into the messages' text, or use a template that shows them (redraft serve "
                "--chat-template FILE)."
            )

    def encode_guarded(
        self, messages: Sequence[Message], options: ChatOptions, text: str
    ) -> list[int] | None:
        """Encode the rendered `text`, keeping any control token that a message spells as text.

        Return None if it holds no such token, in which case the tokenizer can encode it as usual.
        """
        controls = self._control_tokens
        tools = list(options.tools)
        try:
            hidden_messages = [controls.hide(message) for message in messages]
            hidden_tools = controls.hide_in_data(tools)
            hidden_variables = controls.hide_in_data(options.variables)
        except RecursionError:
            raise PromptError("A message or a tool is nested too deeply. Flatten it.") from None
        if (
            hidden_messages == messages
            and hidden_tools == tools
            and hidden_variables == options.variables
        ):
            return None
        hidden_options = options._replace(tools=hidden_tools, variables=hidden_variables)
        guarded_text = self._apply(hidden_messages, hidden_options)
        # The template may have taken them out itself, as some do with a past turn's reasoning.
        if controls.find(guarded_text) == controls.find(text):
            return None
        return controls.encode(guarded_text)

    def _check_options(self, messages: Sequence[Message], options: ChatOptions) -> None:
        if options.continues and messages[-1]["role"] != "assistant":
            raise PromptError(
                "continue_final_message needs a last message whose role is assistant. Add one.",
                param="continue_final_message",
            )
        if options.tools and not self._takes_tools and self.tool_format is None:
            raise _tools_dropped("the tools")
        if "documents" in options.variables:
            self._check_documents(options)
        for name in options.variables:
            subject = f"chat_template_kwargs has {reprlib.repr(name)}"
            if name in self._reserved_names:
                raise PromptError(
                    f"{subject}, which a prompt cannot set in this way. Drop it.",
                    param="chat_template_kwargs",
                )
            if not self.reads(name, with_tools=bool(options.tools)):
                raise PromptError(
                    f"{subject}, which the model's chat template never reads. Drop it.",
                    param="chat_template_kwargs",
                )

    def _check_documents(self, options: ChatOptions) -> None:
        documents = options.variables["documents"]
        is_list = isinstance(documents, list | tuple)
        if not is_list or not all(isinstance(document, Mapping) for document in documents):
            raise PromptError(
                f"documents must be a list of objects, not {reprlib.repr(documents)}.",
                param="documents",
            )
        if not self.reads("documents", with_tools=bool(options.tools)):
            raise PromptError(
                "documents cannot be used: the model's chat template never reads them. Put their "
                "text in a message.",
                param="documents",
            )

    @cached_property
    def _takes_tools(self) -> bool:
        return self.reads("tools", with_tools=True)

    @cached_property
    def _needs_text_defaults(self) -> bool:
        def renders(tool: Tool) -> bool:
            question = {"role": "user", "content": "a"}
            return self._try_sample([question], ChatOptions(tools=[tool])) is not None

        return needs_text_defaults(renders)

    def _adapter(self, *, with_tools: bool) -> HistoryAdapter:
        if with_tools not in self._adapters:
            options = ChatOptions(tools=[SAMPLE_TOOL]) if with_tools else PLAIN_CHAT
            asked_for = format_asked_for(str(self._tokenizer.chat_template))
            self._adapters[with_tools] = HistoryAdapter(
                partial(self._try_sample, options=options),
                self._thought_format,
                tool_format=next(iter(self._named_formats), asked_for),
            )
        return self._adapters[with_tools]

    def _try_sample(self, messages: History, options: ChatOptions) -> str | None:
        try:
            return self._run(messages, options, opens_reply=True)
        except _TooSlow:  # so the other samples would take as long
            raise
        except PromptError:
            return None

    def _apply(self, messages: Sequence[Message], options: ChatOptions) -> str:
        """Adapt the history to the template and run that, with none of `render`'s checks."""
        history = list(messages)
        if options.tools and not self._takes_tools:
            assert self.tool_format is not None
            history = add_to_system_prompt(history, _describe(options.tools, self.tool_format))
            options = options._replace(tools=())
        if options.tools and self._needs_text_defaults:
            options = options._replace(tools=[with_text_defaults(tool) for tool in options.tools])
        is_one_question = [message["role"] for message in history] == ["user"]
        if not is_one_question:  # which needs no rewrite, so the samples need not be tried
            history = self._adapter(with_tools=bool(options.tools)).adapt(history)
        return self._run(history, options, opens_reply=True)

    def _run(self, messages: Sequence[Message], options: ChatOptions, *, opens_reply: bool) -> str:
        """Run the template under its time limit."""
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
            raise _TooSlow(
                f"The model's chat template took over {MAX_TEMPLATE_SECONDS} s. Send fewer "
                "messages or tools, or use another template."
            ) from None
        except Exception as cause:  # a template is a program, and can fail in any way
            reason = str(cause)[:_LONGEST_REASON]
            if type(cause) is jinja2.TemplateError:  # the template called raise_exception
                message = f"The model's chat template refuses these messages: {reason}"
            else:
                message = (
                    f"The model's chat template fails ({type(cause).__name__}: {reason}). Pass the "
                    "prompt as a string (--raw), or correct the checkpoint's template and rebuild."
                )
            raise PromptError(message) from cause

    def _check_none_is_dropped(self, messages: Sequence[Message], options: ChatOptions) -> None:
        """Render the chat with a probe for each text, tool and document, and require them all.

        Many templates skip a role that they do not know, or a key of a document.
        """
        message_probes = {}
        probed_messages = [dict(message) for message in messages]
        for index, message in enumerate(probed_messages):
            # Some templates leave out the text beside a tool call, by design.
            if message["content"].strip() and not message.get("tool_calls"):
                message_probes[index] = _numbered_probe(index)
                message["content"] = message_probes[index]
        tool_probes = [_numbered_probe(len(messages) + i) for i in range(len(options.tools))]
        probed_tools = list(map(_renamed, options.tools, tool_probes))

        probed_options = options._replace(tools=probed_tools)
        documents = options.variables.get("documents", ())
        first_number = len(messages) + len(tool_probes)
        document_probes = [_numbered_probe(first_number + i) for i in range(len(documents))]
        if documents:
            probed_documents = list(map(_with_text, documents, document_probes))
            variables = {**options.variables, "documents": probed_documents}
            probed_options = probed_options._replace(variables=variables)

        try:
            text = self._apply(probed_messages, probed_options)
        except PromptError:  # a template that refuses the probes does read the messages
            return
        written = set(re.findall(rf"{_PROBE}\d{{9}}", text))
        for index, probe in enumerate(tool_probes):
            if probe not in written:
                raise _tools_dropped(f"tools[{index}]")
        for index, probe in enumerate(document_probes):
            if probe not in written:
                raise PromptError(
                    f"The model's chat template would leave out the text of documents[{index}]. "
                    'Put it under the key that the template reads, which is usually "text".',
                    param="documents",
                )
        for index, probe in message_probes.items():
            if probe not in written:
                raise PromptError(
                    f"The model's chat template would leave out messages[{index}], whose role is "
                    f"{reprlib.repr(messages[index]['role'])}. Move its text into another message, "
                    "or pass the prompt as a string (--raw)."
                )

    @cached_property
    def _reserved_names(self) -> set[str]:
        """The variables that transformers would take as its arguments, or that it sets itself."""
        from transformers import PreTrainedTokenizerBase

        arguments = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters
        return {"messages", *arguments, *self._tokenizer.special_tokens_map} - {"documents"}

    @cached_property
    def _control_tokens(self) -> ControlTokens:
        """Any added token in brackets is a tag. One that frames a plain turn is also a marker.

        Neither need be marked as special: DeepSeek's token for a user's turn is a marker, and
        Qwen's <tool_call> is only a tag.
        """
        sample_text = ""
        for roles in _SAMPLE_CHATS:
            turns = [{"role": role, "content": "a"} for role in roles]
            with suppress(PromptError):
                sample_text += self._run(turns, PLAIN_CHAT, opens_reply=False)
        tags = {
            id_: token.content
            for id_, token in self._tokenizer.added_tokens_decoder.items()
            if re.fullmatch(r"[<\[].+[>\]]", token.content)
        }
        markers = [id_ for id_, spelling in tags.items() if spelling in sample_text]
        return ControlTokens(self._tokenizer, markers, tags)


@lru_cache(maxsize=8)
def _names_in(source: str) -> frozenset[str]:
    """Return the names that a template uses, other than as attributes.

    This uses Jinja's lexer, since its parser does not know the tags that transformers adds.
    """
    names = set()
    previous = ""
    try:
        for _, kind, text in jinja2.Environment().lex(source):
            if kind == "name" and previous != ".":
                names.add(text)
            if kind != "whitespace":
                previous = text
    except jinja2.TemplateSyntaxError:  # rendering will report it
        return frozenset()
    return frozenset(names)


def _numbered_probe(number: int) -> str:
    return f"{_PROBE}{number:09}"


def _renamed(tool: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    """Return a copy of a tool, or of a call of one, under another name."""
    function = tool.get("function")
    if isinstance(function, Mapping):
        return {**tool, "function": {**function, "name": name}}
    return {**tool, "name": name}


def _with_text(document: Mapping[str, Any], text: str) -> Mapping[str, Any]:
    """Return a copy of a document with another text: under "text", or else its longest value."""
    longest = max(document, key=lambda key: len(str(document[key])), default="text")
    return {**document, "text" if "text" in document else longest: text}


def _describe(tools: Sequence[Mapping[str, Any]], tool_format: ToolFormat) -> str:
    """Return a system prompt that offers the tools, for a template that has no place for them."""
    lines = [as_json(tool.get("function", tool)) for tool in tools]
    example = tool_format.write([_EXAMPLE_CALL])
    return "\n".join(["You can call these tools:", *lines, "", "To call one, write:", example])


def _tools_dropped(which: str) -> PromptError:
    return PromptError(
        f"tools cannot be used: the model's chat template would leave out {which}. Use a model "
        "that calls tools, or a template that shows them (redraft serve --chat-template FILE).",
        param="tools",
    )

"""Learning which forms of a history a chat template refuses or cuts, by trying it on samples.

A rewrite is used only for a template that fails a sample without it, and passes with it. So a
history that the template takes whole is given to it as it came.
"""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any, NamedTuple

from redraft.checkpoints.tokenization import history
from redraft.checkpoints.tokenization.call_formats import ID_LENGTH, Call, ToolFormat
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.history import History, Rewrite
from redraft.checkpoints.tokenization.thought_formats import ThoughtFormat

SAMPLE_CALL = Call("look_up", {"word": "xylophone"}, id="a" * ID_LENGTH)
SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": SAMPLE_CALL.name,
        "description": "Look a word up.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "A word."}},
            "required": ["word"],
        },
    },
}
_SECOND_CALL = Call(SAMPLE_CALL.name, {"word": "zeppelin"}, id="b" * ID_LENGTH)
_THOUGHT = {"reasoning": "ocarina", "reasoning_content": "ocarina"}


class _Sample(NamedTuple):
    messages: History
    texts: list[str]  # which the template must show


class _Quirk(NamedTuple):
    sample: _Sample  # which a template with this quirk fails
    remedies: list[list[Rewrite]]  # each is tried in turn
    also_passes: _Sample | None = None  # a longer chat, which a remedy must not spoil


class HistoryAdapter:
    """Puts a history in a form that one template shows whole."""

    def __init__(
        self,
        render: Callable[[History], str | None],  # None if the template refuses the history
        thought_format: ThoughtFormat | None,
        tool_format: ToolFormat | None,  # in which to write calls, if the template writes none
    ) -> None:
        self._render = render
        as_text = None
        if tool_format:
            as_text = partial(history.calls_as_text, tool_format=tool_format)
        inline = None
        if thought_format:
            inline = partial(history.thoughts_as_text, thought_format=thought_format)

        # Rewrites run in this order, whichever were learned first.
        order: list[Rewrite | None] = [
            history.gather_system_messages,
            history.join_system_messages,
            history.system_as_developer,
            history.system_into_first_user,
            history.system_into_last_user,
            history.join_neighbours,
            history.user_speaks_first,
            history.order_results,
            history.answer_after_results,
            history.fill_empty_answers,
            history.thoughts_as_thinking,
            inline,
            history.text_before_calls,
            history.one_call_at_a_time,
            history.short_ids,
            history.arguments_as_objects,
            history.arguments_as_text,
            as_text,
            history.results_as_tool_response,
            history.results_as_user,
        ]
        self._order = [rewrite for rewrite in order if rewrite]
        self._rewrites: set[Rewrite] = {history.order_results}
        for quirk in (*_chat_quirks(), *_tool_quirks(as_text)):
            self._learn(quirk)
        # A template that closes an empty thought before a call leaves no place for another.
        # Its system prompt may explain the markers, so only what follows the question counts.
        answer = self.sample_call_text().partition(_text_of_turn(0))[2]
        if inline and thought_format and thought_format.closer not in answer:
            self._learn(_Quirk(_sample("user", *_call(**_THOUGHT)), [[inline]]))

    def adapt(self, messages: History) -> History:
        return self._rewrite(messages, self._rewrites)

    def sample_call_text(self) -> str:
        """Return a chat in which the assistant makes `SAMPLE_CALL`. Empty if it is refused."""
        return self._render(self.adapt(_sample("user", *_call()).messages)) or ""

    def _learn(self, quirk: _Quirk) -> None:
        if self._passes(quirk.sample, self._rewrites):
            return
        samples = [quirk.sample, quirk.also_passes] if quirk.also_passes else [quirk.sample]
        for remedy in quirk.remedies:
            rewrites = self._rewrites.union(remedy)
            if all(self._passes(sample, rewrites) for sample in samples):
                self._rewrites = rewrites
                return

    def _passes(self, sample: _Sample, rewrites: Collection[Rewrite]) -> bool:
        text = self._render(self._rewrite(sample.messages, rewrites))
        return text is not None and all(expected in text for expected in sample.texts)

    def _rewrite(self, messages: History, rewrites: Collection[Rewrite]) -> History:
        for rewrite in self._order:
            if rewrite in rewrites:
                messages = rewrite(messages)
        return messages


def _chat_quirks() -> Iterator[_Quirk]:
    """Each sample has one new trait, since it is tried with the remedies for those before it."""
    yield _Quirk(
        _sample("system", "user"), [[history.system_as_developer], [history.system_into_first_user]]
    )
    yield _Quirk(_sample("system", "system", "user"), [[history.join_system_messages]])
    yield _Quirk(_sample("system", "developer", "user"), [[history.join_system_messages]])
    late_system = _sample("system", "user", "assistant", "system", "user")
    yield _Quirk(late_system, [[history.gather_system_messages]])
    yield _Quirk(_sample("user", "user"), [[history.join_neighbours]])
    yield _Quirk(_sample("user", "assistant", "assistant", "user"), [[history.join_neighbours]])
    yield _Quirk(_sample("assistant", "user"), [[history.user_speaks_first]])
    empty_answer = _sample("user", {"role": "assistant", "content": ""}, "user")
    yield _Quirk(empty_answer, [[history.fill_empty_answers]])


def _tool_quirks(calls_as_text: Rewrite | None) -> Iterator[_Quirk]:
    call_remedies: list[list[Rewrite]] = [[history.arguments_as_text]]
    if calls_as_text:
        call_remedies.append([calls_as_text])
        call_remedies.append([calls_as_text, history.results_as_tool_response])
        call_remedies.append([calls_as_text, history.results_as_user])
    yield _Quirk(_sample("user", *_call()), call_remedies)
    yield _Quirk(_sample("system", "user", *_call()), [[history.system_into_last_user]])
    yield _Quirk(_sample("user", *_call(), "user"), [[history.answer_after_results]])

    long_id = SAMPLE_CALL._replace(id="call_" + "a" * 24)
    yield _Quirk(_sample("user", *_call(long_id)), [[history.short_ids]])
    cut_short = SAMPLE_CALL._replace(arguments='{"word": "xylo')
    yield _Quirk(_sample("user", *_call(cut_short)), [[history.arguments_as_objects]])
    two_calls = _sample("user", *_call(SAMPLE_CALL, _SECOND_CALL))
    yield _Quirk(two_calls, [[history.one_call_at_a_time]])

    with_text = _call(content="marimba")
    whole_turn = _sample("user", *with_text, "assistant", "user")
    yield _Quirk(_sample("user", *with_text), [[history.text_before_calls]], whole_turn)
    with_both = _call(content="marimba", **_THOUGHT)
    yield _Quirk(_sample("user", *with_both), [[history.thoughts_as_thinking]])


def _call(*calls: Call, **fields: str) -> History:
    """Return a message with these calls, by default `SAMPLE_CALL`, and then their results."""
    calls = calls or (SAMPLE_CALL,)
    entries = []
    results: History = []
    for call in calls:
        function = {"name": call.name, "arguments": call.arguments}
        entries.append({"id": call.id, "type": "function", "function": function})
        result = {"role": "tool", "name": call.name, "tool_call_id": call.id}
        results.append({**result, "content": f"result{len(results)}"})
    return [{"role": "assistant", "content": "", "tool_calls": entries, **fields}, *results]


def _sample(*turns: str | Message) -> _Sample:
    """A turn is a message, or a role, which stands for a message with a text of its own."""
    messages: History = []
    texts = []
    for index, turn in enumerate(turns):
        text = _text_of_turn(index)
        message: Message = {"role": turn, "content": text} if isinstance(turn, str) else turn
        messages.append(message)
        texts += [message["content"], message.get("reasoning", "")]
        texts += [_word_in(call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    return _Sample(messages, texts)


def _text_of_turn(index: int) -> str:
    return f"text{index}"


def _word_in(arguments: Any) -> str:
    return arguments.rpartition('"')[2] if isinstance(arguments, str) else arguments["word"]

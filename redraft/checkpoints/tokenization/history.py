"""Rewrites that change the form of a chat's history and keep its meaning.

Each returns a new list, and changes no message in place. quirks.py learns which a template needs.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import groupby
from typing import Any

from redraft.checkpoints.tokenization.call_formats import (
    HARMONY_RECIPIENT,
    ID_LENGTH,
    Call,
    ToolFormat,
    as_json,
)
from redraft.checkpoints.tokenization.control_tokens import Message
from redraft.checkpoints.tokenization.thought_formats import HARMONY, ThoughtFormat

History = list[Message]
Rewrite = Callable[[History], History]

_SYSTEM_ROLES = ("system", "developer")
_BLANK = " "  # the content of a turn that says nothing, since some templates refuse an empty one
_SHORT_ID = re.compile(f"[a-zA-Z0-9]{{{ID_LENGTH}}}")


def add_to_system_prompt(history: History, text: str) -> History:
    if not history or not _is_system(history[0]):
        return [{"role": "system", "content": text}, *history]
    return [_merged([history[0], {"content": text}]), *history[1:]]


def join_system_messages(history: History) -> History:
    """Make one message of each run of system and developer messages."""
    rewritten: History = []
    for is_system, run in groupby(history, _is_system):
        messages = list(run)
        rewritten += [_merged(messages)] if is_system else messages
    return rewritten


def gather_system_messages(history: History) -> History:
    """Make one first message of all the system and developer messages, in their order."""
    return join_system_messages(sorted(history, key=_is_system, reverse=True))


def system_as_developer(history: History) -> History:
    return _rename_role(history, "system", "developer")


def system_into_first_user(history: History) -> History:
    return _system_into_user(history, which=0)


def system_into_last_user(history: History) -> History:
    return _system_into_user(history, which=-1)


def join_neighbours(history: History) -> History:
    """Make one message of a user's messages in a row, and one of an assistant's."""
    runs: list[History] = []
    for message in history:
        if runs and _can_join(runs[-1][-1], message):
            runs[-1].append(message)
        else:
            runs.append([message])
    return [_merged(run) for run in runs]


def user_speaks_first(history: History) -> History:
    """Put a blank message from the user before an assistant's greeting."""
    for index, message in enumerate(history):
        if message["role"] == "assistant":
            return [*history[:index], {"role": "user", "content": _BLANK}, *history[index:]]
        if not _is_system(message):
            break
    return history


def answer_after_results(history: History) -> History:
    """Put an empty answer between a tool's result and a user's message."""
    rewritten: History = []
    for message in history:
        if message["role"] == "user" and rewritten and rewritten[-1]["role"] == "tool":
            rewritten.append({"role": "assistant", "content": ""})
        rewritten.append(message)
    return rewritten


def fill_empty_answers(history: History) -> History:
    def filled(message: Message) -> Message:
        is_empty = not message["content"] and not message.get("tool_calls")
        if message["role"] == "assistant" and is_empty:
            return {**message, "content": _BLANK}
        return message

    return [filled(message) for message in history]


def order_results(history: History) -> History:
    """Put results in the order of their calls, since most templates show no id to match them by."""
    rewritten: History = []
    for message, results in _with_results(history):
        places = {_id_of(call): place for place, call in enumerate(message.get("tool_calls", ()))}
        if all(_answered_id(result) in places for result in results):
            results = sorted(results, key=lambda result: places[_answered_id(result)])
        rewritten += [message, *results]
    return rewritten


def one_call_at_a_time(history: History) -> History:
    """Give each of a message's calls a message of its own, which its result follows."""
    rewritten: History = []
    for message, results in _with_results(history):
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            rewritten += [message, *results]
            continue
        results_by_call = _match_results(calls, results)
        for index, call in enumerate(calls):
            base = message if index == 0 else {"role": message["role"], "content": ""}
            rewritten += [{**base, "tool_calls": [call]}, *results_by_call[index]]
    return rewritten


def text_before_calls(history: History) -> History:
    """Give the text beside a message's calls a message of its own."""
    rewritten: History = []
    for message in history:
        if message.get("tool_calls") and message["content"].strip():
            rewritten.append({"role": message["role"], "content": message["content"]})
            rewritten.append({**message, "content": ""})
        else:
            rewritten.append(message)
    return rewritten


def thoughts_as_thinking(history: History) -> History:
    """Put the thought that led to a call under the key `thinking`, which harmony's template reads.

    That template takes a text beside a call for a thought too, and refuses to be given both.
    """

    def moved(message: Message) -> Message:
        if not (message.get("tool_calls") and message.get("reasoning")):
            return message
        thinking = _paragraphs(str(message["reasoning"]), message["content"])
        return {**message, "thinking": thinking, "content": ""}

    return [moved(message) for message in history]


def thoughts_as_text(history: History, thought_format: ThoughtFormat) -> History:
    """Write into their messages the thoughts that led to calls since the user last spoke."""
    rewritten = list(history)
    for index, message in reversed(list(enumerate(history))):
        if message["role"] == "user":
            break
        if message.get("tool_calls") and message.get("reasoning"):
            thought = f"{thought_format.opener}{message['reasoning']}{thought_format.closer}"
            rewritten[index] = {**message, "content": thought + message["content"]}
    return rewritten


def without_harmony_headers(history: History) -> History:
    """Keep only the answer of each earlier reply that is given whole, as `generate` returns it.

    gpt-oss's template refuses the headers, and shows no thought of a turn that has ended.
    """

    def answer_only(message: Message) -> Message:
        content = message["content"]
        is_whole_reply = content.startswith((HARMONY.opener, HARMONY.answer_header))
        before_answer, _, answer = content.partition(HARMONY.answer_header)
        has_call = HARMONY_RECIPIENT in before_answer or message.get("tool_calls")
        if message["role"] == "assistant" and is_whole_reply and not has_call:
            return {**message, "content": answer}
        return message

    return [*map(answer_only, history[:-1]), *history[-1:]]


def short_ids(history: History) -> History:
    """Replace each id that is not nine letters and digits by a hash that is."""

    def shortened(call_id: str) -> str:
        if _SHORT_ID.fullmatch(call_id):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:ID_LENGTH]

    rewritten = _map_calls(history, lambda call: {**call, "id": shortened(_id_of(call))})
    for index, message in enumerate(rewritten):
        if message["role"] == "tool":
            rewritten[index] = {**message, "tool_call_id": shortened(_answered_id(message))}
    return rewritten


def arguments_as_objects(history: History) -> History:
    """Wrap arguments that are no JSON object, as those of a call that was cut short."""

    def wrapped(arguments: Any) -> Any:
        return arguments if isinstance(arguments, Mapping) else {"invalid_json": arguments}

    return _map_arguments(history, wrapped)


def arguments_as_text(history: History) -> History:
    return _map_arguments(
        history, lambda value: value if isinstance(value, str) else as_json(value)
    )


def results_as_tool_response(history: History) -> History:
    """Give results the role that Granite 3.0's template has for them."""
    return _rename_role(history, "tool", "tool_response")


def results_as_user(history: History) -> History:
    """Give results as the user's words, for a template that has no role for them."""

    def retold(message: Message) -> Message:
        if message["role"] != "tool":
            return message
        return {"role": "user", "content": f"The tool returned:\n{message['content']}"}

    return join_neighbours([retold(message) for message in history])


def calls_as_text(history: History, tool_format: ToolFormat) -> History:
    """Write each message's calls at the end of its content, as the model wrote them."""

    def written(message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        calls = tool_format.write(map(_as_call, message["tool_calls"]))
        content = f"{message['content']}\n{calls}" if message["content"] else calls
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return {**others, "content": content}

    return [written(message) for message in history]


def _is_system(message: Message) -> bool:
    return message["role"] in _SYSTEM_ROLES


def _system_into_user(history: History, which: int) -> History:
    """Put the system prompt at the start of the user's message that has this index among them."""
    system, *rest = gather_system_messages(history)
    if not _is_system(system):
        return history
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not users:
        return [{**system, "role": "user"}, *rest]
    user = rest[users[which]]
    rest[users[which]] = {**user, "content": _paragraphs(system["content"], user["content"])}
    return rest


def _rename_role(history: History, old: str, new: str) -> History:
    return [{**message, "role": new} if message["role"] == old else message for message in history]


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _can_join(first: Message, second: Message) -> bool:
    is_same_speaker = first["role"] == second["role"] and first.get("name") == second.get("name")
    has_calls = bool(first.get("tool_calls"))
    return is_same_speaker and first["role"] in ("user", "assistant") and not has_calls


def _merged(messages: History) -> Message:
    """One message with the first one's role, and all of their texts and thoughts."""
    merged: dict[str, Any] = {}
    for message in reversed(messages):
        merged.update(message)
    for key in ("content", "reasoning", "reasoning_content"):
        if key in merged:
            merged[key] = _paragraphs(*(str(message.get(key, "")) for message in messages))
    return merged


def _with_results(history: History) -> Iterator[tuple[Message, History]]:
    """Yield each message with the tools' results that follow it."""
    start = 0
    while start < len(history):
        end = start + 1
        while end < len(history) and history[end]["role"] == "tool":
            end += 1
        yield history[start], history[start + 1 : end]
        start = end


def _match_results(calls: list[Mapping[str, Any]], results: History) -> list[History]:
    """Return each call's results. They are matched by id, or by place if ids are not unique."""
    places = {_id_of(call): place for place, call in enumerate(calls)}
    has_unique_ids = len(places) == len(calls)
    matched: list[History] = [[] for _ in calls]
    for index, result in enumerate(results):
        place = min(index, len(calls) - 1)
        if has_unique_ids:
            place = places.get(_answered_id(result), place)
        matched[place].append(result)
    return matched


def _id_of(call: Mapping[str, Any]) -> str:
    return str(call.get("id", ""))


def _answered_id(result: Message) -> str:
    return str(result.get("tool_call_id", ""))


def _as_call(call: Mapping[str, Any]) -> Call:
    function = call.get("function", call)
    return Call(str(function.get("name", "")), function.get("arguments", {}), _id_of(call))


def _map_calls(history: History, change: Callable[[Any], Any]) -> History:
    def changed(message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        return {**message, "tool_calls": [change(call) for call in message["tool_calls"]]}

    return [changed(message) for message in history]


def _map_arguments(history: History, change: Callable[[Any], Any]) -> History:
    def changed(call: Mapping[str, Any]) -> Mapping[str, Any]:
        if "function" in call:
            return {**call, "function": changed(call["function"])}
        return {**call, "arguments": change(call.get("arguments", {}))}

    return _map_calls(history, changed)

"""The tools of POST /v1/responses: functions, namespaces of functions, and hosted tools."""

from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

from redraft.checks import one_of
from redraft.errors import OptionError
from redraft.runtime.inputs.prompt_fields import MAX_TOOLS
from redraft.server.protocol import hosted_tools
from redraft.server.protocol.fields import NEUTRAL_VALUES
from redraft.server.protocol.hosted_tools import HOSTED, HostedTool, hosted_kind
from redraft.server.protocol.objects import Json, OptionalText, RequestObject, list_of, tagged_union
from redraft.server.protocol.tools import Function

_MAX_NAME_LENGTH = 128  # as for any function


class FunctionTool(Function):
    neutral_values = NEUTRAL_VALUES | {
        "defer_loading": (False,),
        "async": (False,),
        "allowed_callers": (["direct"],),
    }

    type: Annotated[str, one_of(("function",))]


class Namespace(RequestObject):
    label = "A namespace"

    type: Literal["namespace"]
    name: Annotated[str, Function.model_fields["name"].metadata[0]]  # by the rule of a function's
    description: OptionalText = None
    tools: Annotated[list[FunctionTool], list_of(FunctionTool, "functions", MAX_TOOLS)]


ResponsesTool = FunctionTool | Namespace | HostedTool
_TOOL_CLASSES = {"function": FunctionTool, "namespace": Namespace, HOSTED: HostedTool}
TOOLS = list_of(tagged_union(_TOOL_CLASSES, "function", hosted_tools.tag_of), "tools", MAX_TOOLS)


class NameInNamespace(NamedTuple):
    namespace: str
    name: str


def flat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a function. No chat template has namespaces."""
    return f"{namespace}__{name}" if namespace else name


class FlatTools:
    """A request's tools as the one list of functions that the model sees."""

    def __init__(self, tools: Sequence[ResponsesTool]) -> None:
        self.functions: list[Function] = []
        self.namespaced: dict[str, NameInNamespace] = {}  # by the name that the model sees
        self.hosted: list[HostedTool] = []
        for tool in tools:
            if isinstance(tool, HostedTool):
                self.hosted.append(tool)
            elif isinstance(tool, Namespace):
                self._add_namespace(tool)
            else:
                self.functions.append(tool)

    def choice(self, tool_choice: str | Json) -> str | Json:
        """Return `tool_choice` in terms of `functions`. Refuse it if it forces a hosted tool."""
        match tool_choice:
            case "required" if self.hosted and not self.functions:
                raise hosted_tools.forced_call_refusal(self.hosted[0].type)
            case {"type": tool_type} if hosted_kind(tool_type):
                raise hosted_tools.forced_call_refusal(tool_type)
            case {"type": "function"}:
                assert isinstance(tool_choice, dict)
                return self._flat_reference(tool_choice)
            case {"type": "allowed_tools", "mode": mode, "tools": [*allowed]} if (
                len(allowed) <= MAX_TOOLS
            ):
                return {
                    "type": "allowed_tools",
                    "mode": mode,
                    "tools": self._allowed(allowed, mode),
                }
        return tool_choice

    def _add_namespace(self, namespace: Namespace) -> None:
        for index, function in enumerate(namespace.tools):
            name = flat_name(namespace.name, function.name)
            if len(name) > _MAX_NAME_LENGTH:
                raise OptionError(
                    f"tools has {function.name} in {namespace.name}, and the two names together "
                    f"are over {_MAX_NAME_LENGTH} characters. Shorten one.",
                    param="tools",
                )
            description = function.description
            if namespace.description and index == 0:  # once, since it may be long
                about = f"About the {namespace.name} tools: {namespace.description}"
                description = f"{description}\n\n{about}" if description else about
            changes = {"name": name, "description": description}
            self.functions.append(function.model_copy(update=changes))
            self.namespaced[name] = NameInNamespace(namespace.name, function.name)

    def _allowed(self, references: list[object], mode: object) -> list[object]:
        allowed: list[object] = []
        hosted_type = None
        for reference in references:
            if not isinstance(reference, dict):
                allowed.append(reference)  # for `select_tools` to refuse
            elif hosted_kind(reference.get("type")):
                hosted_type = reference["type"]
            else:
                allowed.append(self._flat_reference(reference))
        if hosted_type and mode == "required" and not allowed:
            raise hosted_tools.forced_call_refusal(hosted_type)
        return allowed

    def _flat_reference(self, reference: Json) -> Json:
        """A function in a namespace is named by two fields, or in one as "namespace.name"."""
        namespace = reference.get("namespace")
        name = reference.get("name")
        if not isinstance(name, str):
            return reference
        if isinstance(namespace, str):
            return {**reference, "name": flat_name(namespace, name)}
        namespace, _, inner_name = name.rpartition(".")
        if flat_name(namespace, inner_name) in self.namespaced:
            return {**reference, "name": flat_name(namespace, inner_name)}
        return reference

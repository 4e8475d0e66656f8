"""What /openapi.json says of bodies and replies. The routes handle their JSON without FastAPI."""

from typing import Any, Literal

from pydantic import create_model
from pydantic.json_schema import models_json_schema

from redraft.server.protocol.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from redraft.server.responses.body import ResponsesBody

# mypy cannot follow types that are made at run time.
_model: Any = create_model
_List: Any = list
_IDS = (list[int] | None, None)
_Usage = _model(
    "Usage",
    **dict.fromkeys(("prompt_tokens", "completion_tokens", "total_tokens"), int),
    prompt_tokens_details=_model("PromptDetails", cached_tokens=int),
    completion_tokens_details=_model("CompletionDetails", accepted_prediction_tokens=int),
)
_Top = _model("TopLogprob", token=str, bytes=list[int], logprob=float)
_Entry = _model("TokenLogprob", __base__=_Top, top_logprobs=_List[_Top])
_ChatLogprobs = _model("ChatLogprobs", content=_List[_Entry]) | None
_TextLogprobs = _model(
    "CompletionLogprobs",
    **{"tokens": list[str], "token_logprobs": list[float | None]},
    **{"top_logprobs": list[dict[str, float] | None], "text_offset": list[int]},
)
_TEXT = (str | None, None)
_Ranked = _model("PromptLogprob", logprob=float, rank=int | None, decoded_token=str)
_Dict: Any = dict
_OF_PROMPT: dict[str, Any] = {
    "prompt_token_ids": _IDS,
    "prompt_logprobs": (_List[_Dict[str, _Ranked] | None], []),
}
_Call = _model(
    "ReplyToolCall",
    index=(int | None, None),
    id=_TEXT,
    type=(Literal["function"], "function"),
    function=_model("ReplyFunction", name=_TEXT, arguments=str),
)
_Said = _model(
    "ReplyMessage",
    role=(Literal["assistant"], "assistant"),
    content=str | None,
    **dict.fromkeys(("reasoning", "reasoning_content"), _TEXT),
    tool_calls=(_List[_Call], []),
)
Model = _model("Model", id=str, object=Literal["model"], created=int, owned_by=str)
Models = _model("Models", object=Literal["list"], data=_List[Model])
_Error = _model("Error", message=str, type=str, param=str | None, code=str | None)
FAILURES: Any = {"default": {"model": _model("Failure", error=_Error), "description": "A failure"}}


def _reply(name: str, kind: str, **own: Any) -> Any:
    own |= {"token_ids": _IDS, **_OF_PROMPT}
    reasons = Literal["stop", "length", "tool_calls", None]
    choice = _model(f"{name}Choice", index=int, finish_reason=reasons, **own)
    head = {"id": str, "object": Literal[kind], "created": int, "model": str}
    return _model(name, **head, choices=_List[choice], usage=(_Usage | None, None), **_OF_PROMPT)


def _route(body: Any, whole: Any, event: Any = None) -> dict[str, Any]:
    def content(kind: str, model: Any) -> dict[str, Any]:
        return {"content": {kind: {"schema": {"$ref": _REF.format(model=model.__name__)}}}}

    streamed = content("text/event-stream", event) if event else {}
    return {
        "openapi_extra": {"requestBody": {"required": True, **content("application/json", body)}},
        "responses": {200: {"model": whole, **streamed}},
    }


_REF = "#/components/schemas/{model}"
_Chat = _reply("Chat", "chat.completion", message=_Said, logprobs=_ChatLogprobs)
_Chunk = _reply("ChatChunk", "chat.completion.chunk", delta=_Said, logprobs=_ChatLogprobs)
_Completion = _reply("Completion", "text_completion", text=str, logprobs=_TextLogprobs | None)
CHAT, COMPLETION = _route(ChatBody, _Chat, _Chunk), _route(CompletionBody, _Completion, _Completion)
_OPENAIS = {"__doc__": "As in OpenAI's Responses API.", "__config__": {"extra": "allow"}}
_Response = _model(
    "Response",
    **_OPENAIS,
    id=str,
    status=Literal["completed", "incomplete"],
    output=list[dict[str, Any]],
)
_Event = _model("ResponseEvent", **_OPENAIS, type=str, sequence_number=int)
RESPONSES = _route(ResponsesBody, _Response, _Event)
_Tokens = _model(
    "Tokens", count=int, max_model_len=int, tokens=list[int], token_strs=list[str] | None
)
TOKENIZE = _route(TokenizeBody, _Tokens)
DETOKENIZE = _route(DetokenizeBody, _model("Detokenized", prompt=str))


def schemas(defaults: dict[str, Any]) -> dict[str, Any]:
    """Those that FastAPI does not know of. `defaults` take the place of OpenAI's."""
    sampled = (ChatBody, CompletionBody, ResponsesBody)
    models = [(m, "validation") for m in (*sampled, TokenizeBody, DetokenizeBody, _Chunk, _Event)]
    found = models_json_schema(models, ref_template=_REF)[1]["$defs"]  # type: ignore[arg-type]
    for body in sampled:
        described = found[body.__name__]["properties"]
        for name, value in defaults.items():
            described[name if name in described else "max_output_tokens"]["default"] = value
    return found

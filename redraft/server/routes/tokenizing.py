"""/tokenize and /detokenize, as vLLM has them."""

from redraft.errors import OptionError
from redraft.runtime.inputs.encoding import encode, outside
from redraft.server.protocol.bodies import DetokenizeBody, TokenizeBody
from redraft.server.protocol.objects import Json
from redraft.server.routes.chats import Chat, prompt_of
from redraft.server.routes.reading import reading
from redraft.server.served import Served


def tokenize(data: bytes, served: Served) -> Json:
    with reading(data, TokenizeBody, served, "prompt") as body:
        if (body.prompt is None) == (body.messages is None):
            raise OptionError("The body needs either prompt or messages. Give one of them.")
        if body.messages and body.add_special_tokens:
            raise OptionError(
                "add_special_tokens is for a prompt: a template adds its own. Drop it."
            )
        turns = [message.turn for message in body.messages or ()]
        prompt = prompt_of(Chat(turns, [tool.function for tool in body.tools]), body, served)
        tokens = encode(
            prompt | {"prompt": body.prompt, "messages": turns or None},
            served.manifest,
            served.tokenizer,
            must_fit=False,
            add_special_tokens=body.add_special_tokens is not False,
        ).tokens
    return {
        "count": len(tokens),
        "max_model_len": served.manifest.max_seq_len,
        "tokens": tokens,
        "token_strs": served.tokenizer.pieces(tokens) if body.return_token_strs else None,
    }


def detokenize(data: bytes, served: Served) -> Json:
    with reading(data, DetokenizeBody, served, "tokens") as body:
        if (largest := max(body.tokens, default=0)) >= served.manifest.vocab_size:
            raise OptionError(f"tokens holds {outside(largest, served.manifest)}")
    return {"prompt": served.tokenizer.decode(body.tokens, with_special=True)}

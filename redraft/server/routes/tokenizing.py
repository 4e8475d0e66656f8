"""POST /tokenize and /detokenize, as vLLM has them."""

from redraft.errors import OptionError
from redraft.runtime.inputs.encoding import describe_unknown_token, encode
from redraft.server.model import ServedModel
from redraft.server.protocol.bodies import DetokenizeBody, TokenizeBody
from redraft.server.protocol.replies import DetokenizeReply, TokenizeReply
from redraft.server.routes.chat_prompt import ChatInput, engine_prompt
from redraft.server.routes.validation import as_api_errors, parse_body


def tokenize(data: bytes, model: ServedModel) -> TokenizeReply:
    with as_api_errors(TokenizeBody, prompt_field="prompt"):
        body = parse_body(data, TokenizeBody, model.name)
        has_prompt = body.prompt is not None
        has_messages = body.messages is not None
        if has_prompt == has_messages:
            raise OptionError(
                "The body needs either prompt or messages. Give one of them.", param="prompt"
            )
        if has_messages and body.add_special_tokens:
            raise OptionError(
                "add_special_tokens is for a prompt: a template adds its own. Drop it.",
                param="add_special_tokens",
            )
        chat = ChatInput(
            messages=[message.to_engine_message() for message in body.messages or []],
            template_fields=body,
            tools=[tool.function for tool in body.tools],
        )
        prompt = engine_prompt(chat, model.tokenizer)
        if has_prompt:  # any tools or template options stay, for the engine to refuse by name
            prompt.update(prompt=body.prompt, messages=None)
        encoded = encode(
            prompt,
            model.manifest,
            model.tokenizer,
            must_fit=False,
            add_special_tokens=body.add_special_tokens is not False,
        )
    return {
        "count": len(encoded.tokens),
        "max_model_len": model.manifest.max_seq_len,
        "tokens": encoded.tokens,
        "token_strs": model.tokenizer.pieces(encoded.tokens) if body.return_token_strs else None,
    }


def detokenize(data: bytes, model: ServedModel) -> DetokenizeReply:
    with as_api_errors(DetokenizeBody, prompt_field="tokens"):
        body = parse_body(data, DetokenizeBody, model.name)
        largest = max(body.tokens, default=0)
        if largest >= model.manifest.vocab_size:
            raise OptionError(
                f"tokens holds {describe_unknown_token(largest, model.manifest)}", param="tokens"
            )
    return {"prompt": model.tokenizer.decode(body.tokens, with_special=True)}

"""Checking a prompt and its settings against one engine, before any work is done."""

import re
from collections.abc import Collection
from pathlib import Path

from redraft import checks
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import OptionError
from redraft.format.manifest import Manifest
from redraft.runtime.constraints.answer import Answer
from redraft.runtime.constraints.constraint import Constraint
from redraft.runtime.constraints.json_rules import JsonCursor, JsonRules
from redraft.runtime.inputs.encoding import NO_TOKENIZER, Encoded, Prompt, encode, outside
from redraft.runtime.params import CONSTRAINTS, SamplingParams, constraint_name, stop_tokens
from redraft.runtime.request import Request

_DEFAULTS = SamplingParams()
# The settings that need each optional input. An engine that an earlier release built may lack one.
_FEATURES = {
    "logprob_rows": ("logprobs",),
    "mask_rows": CONSTRAINTS,
    "control_rows": (
        *("repetition_penalty", "frequency_penalty", "presence_penalty"),
        *("logit_bias", "banned_token_ids", "min_tokens"),
    ),
}


def make_request(
    prompt: Prompt,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    folder: Path | None = None,
) -> Request:
    """A refusal names paths only if `folder` is given, since a server's callers see it too."""
    if not isinstance(params, SamplingParams):
        raise checks.refusal("params", "a redraft.SamplingParams", params)
    encoded = encode(prompt, manifest, tokenizer)
    check_settings(encoded, params, manifest, tokenizer, folder)
    return request_for(encoded, params, manifest, tokenizer)


def check_settings(
    prompt: Encoded,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    folder: Path | None = None,
) -> None:
    _check_params(params, manifest, room=manifest.max_seq_len - prompt.length)
    _check_features(prompt, params, manifest, folder)
    if prompt.virtual.length and params.prompt_logprobs is not None:
        raise OptionError("prompt_logprobs needs a prompt of tokens alone. Leave out one or other.")
    if params.stop and tokenizer is None:
        raise OptionError(f"{NO_TOKENIZER}, so it cannot honour stop. Use stop_token_ids.")


def request_for(
    prompt: Encoded,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    shown_special_tokens: Collection[int] = (),
    json_rules: JsonRules | None = None,  # for the JSON within a grammar
    sample: int = 0,
) -> Request:
    """For a prompt and settings that have been checked."""
    constraint = None
    if name := constraint_name(params):
        if tokenizer is None:
            raise OptionError(f"{NO_TOKENIZER}, so it cannot honour {name}. Leave that out.")
        constraint = _constraint(name, prompt, params, manifest, tokenizer, json_rules)
    return Request(
        prompt.tokens,
        params,
        virtual=prompt.virtual,
        constraint=constraint,
        salt=prompt.salt,
        sample=sample,
        is_reply=prompt.is_reply,
        shown_special_tokens=shown_special_tokens,
    )


def _constraint(
    name: str,
    prompt: Encoded,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer,
    json_rules: JsonRules | None,
) -> Constraint:
    from redraft.runtime.constraints.grammars import compile_constraint

    matcher, vocabulary, rules = compile_constraint(
        name, getattr(params, name), tokenizer, manifest
    )
    rules = rules or json_rules
    start = Answer(matcher, vocabulary, JsonCursor.start(rules) if rules else None)
    # What a continued message has so far is the start of the text, or else a preamble to it.
    begun = start.after_text(prompt.answer_so_far.encode())
    unfinished = _unfinished_json(prompt.answer_so_far) if name == "json_schema" else ""
    if begun is None and unfinished:
        begun = start.after_text(unfinished.encode())
    if begun is None and unfinished:
        raise OptionError(
            "The message to continue does not begin a text that fits json_schema. Write it on one "
            "line, with the properties in order and a space after each comma and colon."
        )
    endings = stop_tokens(tuple(manifest.end_tokens), params.stop_token_ids)
    gap = tokenizer.encode("\n\n", add_special_tokens=False)
    blank_line = gap[0] if len(gap) == 1 else -1
    return Constraint(
        start, begun or start, manifest.vocab_size, endings, prompt.thinking, blank_line
    )


def _unfinished_json(text: str) -> str:
    """From the first bracket that is never closed."""
    opened = []
    for bracket in re.finditer(r"[][{}]", text):
        if bracket[0] in "[{":
            opened.append(bracket.start())
        elif opened:
            opened.pop()
    return text[opened[0] :] if opened else ""


def encode_prompt(prompt: Prompt, manifest: Manifest, tokenizer: Tokenizer | None) -> list[int]:
    return encode(prompt, manifest, tokenizer).tokens


def _check_features(
    prompt: Encoded, params: SamplingParams, manifest: Manifest, folder: Path | None
) -> None:
    inputs = {spec.name for spec in manifest.signature.inputs}
    lacking = [
        name
        for needed, names in _FEATURES.items()
        for name in names
        if needed not in inputs and getattr(params, name) != getattr(_DEFAULTS, name)
    ]
    if prompt.virtual.length and "prompt_embeds" not in inputs:
        lacking.append("prefix or prompt_embeds")
    if lacking:
        how = f" with:\n{manifest.recipe.command(folder)}" if folder else "."
        raise OptionError(
            f"This engine was built without support for {lacking[0]}. "
            f"Leave that out, or rebuild the engine{how}"
        )


def _check_params(params: SamplingParams, manifest: Manifest, room: int) -> None:
    if (params.tree_size or 1) > manifest.max_nodes:
        raise OptionError(
            f"tree_size is {params.tree_size}, above this engine's max_nodes of "
            f"{manifest.max_nodes}. Lower it, or rebuild with a drafter and a larger --max-nodes."
        )
    if params.min_tokens > room:
        raise OptionError(
            f"min_tokens is {params.min_tokens}, but the prompt leaves room for {room} tokens. "
            "Lower it, or rebuild with a larger --max-seq-len."
        )
    for name in ("logit_bias", "banned_token_ids", "stop_token_ids"):
        if (largest := max(getattr(params, name), default=0)) >= manifest.vocab_size:
            raise OptionError(f"{name} holds {outside(largest, manifest)}")
    banned = set(params.banned_token_ids or ())
    if len(banned) == manifest.vocab_size:
        raise OptionError("banned_token_ids bans every token. Leave at least one.")
    endings = {*manifest.end_tokens, *(params.stop_token_ids or ())}
    if params.min_tokens and len(banned | endings) == manifest.vocab_size:
        raise OptionError(
            "min_tokens cannot be met: every token is in banned_token_ids or ends the text."
        )
    if params.force_eos and not set(manifest.end_tokens) - banned:
        raise OptionError(
            "force_eos needs an end token, and this model has none that is not banned."
        )

"""Checking a prompt and its settings against one engine, before any work is done."""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from redraft import checks
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import OptionError
from redraft.format.manifest import Manifest
from redraft.runtime.constraints.answer import AnswerState
from redraft.runtime.constraints.constraint import Constraint
from redraft.runtime.constraints.json_rules import JsonCursor, JsonRules
from redraft.runtime.constraints.thinking_budget import with_thinking_budget
from redraft.runtime.inputs.encoding import (
    NO_TOKENIZER,
    Encoded,
    Prompt,
    describe_unknown_token,
    encode,
)
from redraft.runtime.params import (
    CONSTRAINTS,
    SamplingParams,
    constraint_name,
    has_thinking_budget,
    stop_tokens,
)
from redraft.runtime.request import Request
from redraft.runtime.thinking import Phase

_DEFAULTS = SamplingParams()
# The settings that need each optional input of the graph. An older engine may lack an input.
_SETTINGS_BY_INPUT = {
    "logprob_rows": ("logprobs",),
    "mask_rows": (*CONSTRAINTS, "thinking_token_budget"),
    "control_rows": (
        "repetition_penalty",
        "frequency_penalty",
        "presence_penalty",
        "logit_bias",
        "banned_token_ids",
        "min_tokens",
    ),
}


def make_request(
    prompt: Prompt,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    folder: Path | None = None,
) -> Request:
    """Encode a prompt, check its settings against the engine, and compile any constraint.

    A refusal names the engine's paths only if `folder` is given, since a server's clients see it.
    """
    if not isinstance(params, SamplingParams):
        raise checks.refusal("params", "a redraft.SamplingParams", params)
    encoded = encode(prompt, manifest, tokenizer)
    check_settings(encoded, params, manifest, tokenizer, folder)
    # Without its markers, a reply's thought could not be told from its answer.
    markers = encoded.thinking.markers if encoded.is_reply else []
    shown = tokenizer.special_tokens_in(markers) if tokenizer else ()
    return request_for(encoded, params, manifest, tokenizer, shown_special_tokens=shown)


def check_settings(
    prompt: Encoded,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    folder: Path | None = None,
) -> None:
    """Refuse the settings that this engine cannot honour for this prompt."""
    _check_params(params, manifest, room=manifest.max_seq_len - prompt.length)
    _check_engine_features(prompt, params, manifest, folder)
    if prompt.virtual.length and params.prompt_logprobs is not None:
        raise OptionError(
            "prompt_logprobs needs a prompt of tokens alone. Leave out one or other.",
            param="prompt_logprobs",
        )
    if params.stop and tokenizer is None:
        raise OptionError(f"{NO_TOKENIZER}, so it cannot honour stop. Use stop_token_ids.")


def request_for(
    prompt: Encoded,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer | None,
    shown_special_tokens: Collection[int] = (),
    json_rules: JsonRules | None = None,  # for the JSON within a grammar
    sample: int = 0,  # which of the prompt's samples this is
) -> Request:
    """The request for settings that `check_settings` has passed. It compiles any constraint."""
    constraint = None
    name = constraint_name(params)
    if name is not None:
        if tokenizer is None:
            raise OptionError(f"{NO_TOKENIZER}, so it cannot honour {name}. Leave that out.")
        constraint = _make_constraint(name, prompt, params, manifest, tokenizer, json_rules)
    constraint = with_thinking_budget(constraint, prompt.thinking, params, manifest, tokenizer)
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


def _make_constraint(
    name: str,
    prompt: Encoded,
    params: SamplingParams,
    manifest: Manifest,
    tokenizer: Tokenizer,
    json_rules: JsonRules | None,
) -> Constraint:
    """The constraint in the setting `name`, in its state at the end of the prompt."""
    from redraft.runtime.constraints.grammars import compile_constraint  # which loads llguidance

    grammar = compile_constraint(name, getattr(params, name), tokenizer, manifest)
    rules = grammar.rules or json_rules
    cursor = JsonCursor.start(rules) if rules else None
    start = AnswerState(grammar.matcher, grammar.vocabulary, cursor)
    answer = _continued_answer(start, prompt.answer_so_far, is_json=name == "json_schema")
    blank_line_tokens = tokenizer.encode("\n\n", add_special_tokens=False)

    thinking = prompt.thinking
    if thinking.has_headers and thinking.phase is not Phase.ANSWERING:
        header = tokenizer.encode(thinking.answer_header, add_special_tokens=False)
        next_message = tokenizer.encode(thinking.next_message, add_special_tokens=False)
        answer = replace(answer, header=tuple(header))
        start = replace(start, header=(*next_message, *header))
        blank_line_tokens = []
    return Constraint(
        start=start,
        answer=answer,
        vocab_size=manifest.vocab_size,
        end_tokens=stop_tokens(tuple(manifest.end_tokens), params.stop_token_ids),
        thinking=thinking,
        blank_line=blank_line_tokens[0] if len(blank_line_tokens) == 1 else None,
    )


def _continued_answer(start: AnswerState, text: str, *, is_json: bool) -> AnswerState:
    """The state after `text`, which is what a message that the model continues has so far.

    A text that does not fit the constraint is taken as a preamble, and the answer starts after it.
    If that text ends in unfinished JSON, however, then the JSON must fit.
    """
    state = start.after_text(text.encode())
    if state is not None:
        return state
    unfinished = _unfinished_json(text) if is_json else ""
    if not unfinished:
        return start
    state = start.after_text(unfinished.encode())
    if state is None:
        raise OptionError(
            "The message to continue does not begin a text that fits json_schema. Write it on one "
            "line, with the properties in order and a space after each comma and colon.",
            param="json_schema",
        )
    return state


def _unfinished_json(text: str) -> str:
    """The text from the first bracket that is never closed. Empty if there is none."""
    open_positions = []
    for bracket in re.finditer(r"[][{}]", text):
        if bracket[0] in "[{":
            open_positions.append(bracket.start())
        elif open_positions:
            open_positions.pop()
    return text[open_positions[0] :] if open_positions else ""


def encode_prompt(prompt: Prompt, manifest: Manifest, tokenizer: Tokenizer | None) -> list[int]:
    return encode(prompt, manifest, tokenizer).tokens


def _check_engine_features(
    prompt: Encoded, params: SamplingParams, manifest: Manifest, folder: Path | None
) -> None:
    """Refuse a setting that needs an input which this engine's graph lacks."""
    inputs = {spec.name for spec in manifest.signature.inputs}
    unsupported = []
    for input_name, settings in _SETTINGS_BY_INPUT.items():
        if input_name not in inputs:
            unsupported += [name for name in settings if _is_set(params, name)]
    if prompt.virtual.length and "prompt_embeds" not in inputs:
        unsupported.append("prefix or prompt_embeds")
    if unsupported:
        ending = f" with:\n{manifest.recipe.command(folder)}" if folder else "."
        raise OptionError(
            f"This engine was built without support for {unsupported[0]}. "
            f"Leave that out, or rebuild the engine{ending}",
            param=unsupported[0],
        )


def _is_set(params: SamplingParams, name: str) -> bool:
    if name == "thinking_token_budget":
        return has_thinking_budget(params)
    return getattr(params, name) != getattr(_DEFAULTS, name)


def _check_params(params: SamplingParams, manifest: Manifest, room: int) -> None:
    """Check the settings against the engine's sizes. `room` is the tokens left for the answer."""
    if (params.tree_size or 1) > manifest.max_nodes:
        raise OptionError(
            f"tree_size is {params.tree_size}, above this engine's max_nodes of "
            f"{manifest.max_nodes}. Lower it, or rebuild with a drafter and a larger --max-nodes.",
            param="tree_size",
        )
    if params.min_tokens > room:
        raise OptionError(
            f"min_tokens is {params.min_tokens}, but the prompt leaves room for {room} tokens. "
            "Lower it, or rebuild with a larger --max-seq-len.",
            param="min_tokens",
        )
    for name in ("logit_bias", "banned_token_ids", "stop_token_ids"):
        largest = max(getattr(params, name), default=0)
        if largest >= manifest.vocab_size:
            raise OptionError(
                f"{name} holds {describe_unknown_token(largest, manifest)}", param=name
            )
    banned = set(params.banned_token_ids or ())
    if len(banned) == manifest.vocab_size:
        raise OptionError(
            "banned_token_ids bans every token. Leave at least one.", param="banned_token_ids"
        )
    end_tokens = {*manifest.end_tokens, *(params.stop_token_ids or ())}
    if params.min_tokens and len(banned | end_tokens) == manifest.vocab_size:
        raise OptionError(
            "min_tokens cannot be met: every token is in banned_token_ids or ends the text.",
            param="min_tokens",
        )
    if params.force_eos and banned.issuperset(manifest.end_tokens):
        raise OptionError(
            "force_eos needs an end token, and this model has none that is not banned.",
            param="force_eos",
        )

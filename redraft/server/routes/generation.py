"""What every generating route asks of the engine: prompts, settings and a constraint."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from redraft.errors import OptionError
from redraft.runtime.inputs.encoding import Encoded
from redraft.runtime.inputs.prompts import check_settings, request_for
from redraft.runtime.params import SamplingParams
from redraft.runtime.request import Request
from redraft.server.model import ServedModel
from redraft.server.parsers.answer_parser import AnswerSpec
from redraft.server.protocol.bodies import SAMPLING_FIELDS, GenerationBody
from redraft.server.protocol.formats import ConstraintSpec
from redraft.server.protocol.logprobs import fit_logprobs_limit
from redraft.server.routes.validation import as_api_errors


@dataclass(frozen=True)
class Generation:
    """One HTTP call's work, checked. It does not keep the call's body, which may be large."""

    model: ServedModel
    prompts: Sequence[Encoded]
    n: int  # choices for each prompt
    params: SamplingParams
    constraint: ConstraintSpec | None
    answer_spec: AnswerSpec
    stream: bool
    body_type: type[GenerationBody]  # so that a refusal can name one of its fields

    def engine_requests(self) -> list[Request]:
        """Return a request for each choice: n for the first prompt, then n for the next.

        This compiles the constraint, which may take seconds.
        """
        manifest = self.model.manifest
        tokenizer = self.model.tokenizer
        markers = self.answer_spec.marker_tokens(tokenizer)
        json_rules = self.constraint.json_rules if self.constraint else None
        with as_api_errors(self.body_type, prompt_field=""), _naming_request_field(self.constraint):
            return [
                request_for(
                    prompt,
                    self.params,
                    manifest,
                    tokenizer,
                    shown_special_tokens=markers,
                    json_rules=json_rules,
                    sample=sample,
                )
                for prompt in self.prompts
                for sample in range(self.n)
            ]


def plan_generation(
    body: GenerationBody,
    model: ServedModel,
    prompts: Sequence[Encoded],
    *,
    constraint: ConstraintSpec | None,
    answer_spec: AnswerSpec,
    max_tokens: int | None,
    n: int = 1,
    logprobs: int | None = None,
    prompt_logprobs: int | None = None,
) -> Generation:
    """Check a body's settings against the engine. The keywords are those that routes differ in."""
    settings = _sampling_settings(body, model)
    settings.update(max_tokens=max_tokens, logprobs=logprobs, prompt_logprobs=prompt_logprobs)
    if constraint:
        settings[constraint.sampling_field] = constraint.value
    with _naming_request_field(constraint):
        params = SamplingParams(**settings)
        for prompt in prompts:
            check_settings(prompt, params, model.manifest, model.tokenizer)
    prompt_lengths = [prompt.length for prompt in prompts]
    return Generation(
        model=model,
        prompts=prompts,
        n=n,
        params=fit_logprobs_limit(params, prompt_lengths, n, model.manifest.max_seq_len),
        constraint=constraint,
        answer_spec=answer_spec,
        stream=body.stream,
        body_type=type(body),
    )


def default_max_tokens(
    body: GenerationBody, model: ServedModel, route_default: int | None = None
) -> int | None:
    """Return the limit for a request that sets none. It never cuts min_tokens short."""
    default = model.sampling_defaults.get("max_tokens", route_default)
    if not default:
        return default
    return max(default, body.min_tokens)


def _sampling_settings(body: GenerationBody, model: ServedModel) -> dict[str, Any]:
    """Return keywords for SamplingParams. The model's defaults fill in what the client left out."""
    settings = {name: getattr(body, name) for name in SAMPLING_FIELDS}
    for name, default in model.sampling_defaults.items():
        if name not in body.model_fields_set:
            settings[name] = default
    settings["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    if body.top_p == 0:  # OpenAI takes it as greedy
        settings.update(top_p=1, temperature=0)
    return settings


@contextmanager
def _naming_request_field(constraint: ConstraintSpec | None) -> Iterator[None]:
    """Reword a refusal that names the constraint's field of SamplingParams, not the client's."""
    try:
        yield
    except OptionError as refusal:
        if constraint is None:
            raise
        pattern = rf"\b{constraint.sampling_field}\b"
        message = re.sub(pattern, constraint.request_field, str(refusal), count=1)
        is_about_it = refusal.param == constraint.sampling_field
        param = constraint.request_field if is_about_it else refusal.param
        raise OptionError(message, param=param) from None

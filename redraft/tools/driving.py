"""Running one request to its end, for a tool that has a core to itself."""

import torch

from redraft.runtime.core import EngineCore
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.outputs.results import Completion
from redraft.runtime.params import SamplingParams
from redraft.runtime.request import Request
from redraft.runtime.worker.batch import Scores


def complete(core: EngineCore, prompt: list[int], params: SamplingParams) -> Completion:
    return _finished(core, make_request(prompt, params, core.manifest, core.tokenizer)).completion()


def complete_unaided(core: EngineCore, prompt: list[int], params: SamplingParams) -> Completion:
    """With the engine's own drafter, and no n-grams beside it."""
    request = Request(prompt, params, core.manifest, core.tokenizer, uses_ngrams=False)
    return _finished(core, request).completion()


def score(core: EngineCore, tokens: list[int]) -> Scores:
    """The logits after each token, and its state after each layer."""
    request = _finished(core, Request(tokens, SamplingParams(), core.manifest, None, scored=True))
    logits, states = zip(*request.scores.values(), strict=True)
    return Scores(torch.cat(logits), torch.cat(states, dim=1))


def _finished(core: EngineCore, request: Request) -> Request:
    core.add(request)
    try:
        while not request.done:
            core.step()
    finally:
        core.abort(request)
    if request.error:
        raise request.error
    return request

"""Running one request to its end, for a tool that has a core to itself."""

from dataclasses import replace

import torch

from redraft.runtime.core import EngineCore
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.outputs.results import Completion, Scores
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.params import SamplingParams
from redraft.runtime.request import Request


def complete(
    core: EngineCore, prompt: list[int], params: SamplingParams, salt: bytes = b""
) -> Completion:
    request = make_request(prompt, params, core.manifest, core.tokenizer)
    return _run(core, replace(request, salt=salt)).completion()


def complete_unaided(core: EngineCore, prompt: list[int], params: SamplingParams) -> Completion:
    """Like `complete`, but the engine's drafter gets no help from n-gram drafts."""
    return _run(core, Request(prompt, params, uses_ngrams=False)).completion()


def score(core: EngineCore, tokens: list[int]) -> Scores:
    """The logits after each token, and each token's hidden state after each layer."""
    chunks = _run(core, Request(tokens, SamplingParams(), scored=True)).scores()
    logits = torch.cat([chunk.logits for chunk in chunks])
    layer_states = torch.cat([chunk.layer_states for chunk in chunks], dim=1)
    return Scores(logits, layer_states)


def _run(core: EngineCore, request: Request) -> OutputStream:
    """Step the core until the request ends, and raise its error if it has one."""
    stream = core.add(request)
    try:
        while not stream.done:
            core.step()
    finally:
        core.abort(stream)
    if stream.error:
        raise stream.error
    return stream

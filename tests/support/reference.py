"""One token at a time with transformers: what every engine must write."""

from collections import Counter

import torch
import transformers

from redraft.runtime.worker.sampling.noise import gumbel_noise
from tests.support.tiny import END


@torch.no_grad()
def raw_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def greedy(model, prompt, count):
    """By transformers' own generate, with no end token."""
    config = transformers.GenerationConfig(
        max_new_tokens=count, do_sample=False, eos_token_id=[-1], pad_token_id=0
    )
    tokens = torch.tensor([prompt])
    output = model.generate(tokens, config, attention_mask=torch.ones_like(tokens))
    return output[0, len(prompt) :].tolist()


def scores(model, prompt, answer, params):
    """The logits for the next token after every control, temperature and truncation."""
    return _processed(raw_logits(model, prompt + answer)[-1], prompt, answer, params)


def _processed(logits, prompt, answer, params):
    ids, logits = torch.tensor([prompt + answer]), logits[None].clone()
    before, after = [], []
    if params.logit_bias:
        biases = {(token,): bias for token, bias in params.logit_bias.items()}
        before.append(transformers.SequenceBiasLogitsProcessor(biases))
    if params.banned_token_ids:
        before.append(transformers.SuppressTokensLogitsProcessor(params.banned_token_ids))
    if params.min_tokens:
        ends = [END, *params.stop_token_ids]
        before.append(
            transformers.MinNewTokensLengthLogitsProcessor(len(prompt), params.min_tokens, ends)
        )
    if params.repetition_penalty != 1:
        before.append(transformers.RepetitionPenaltyLogitsProcessor(params.repetition_penalty))
    if params.force_eos:
        after.append(
            transformers.ForcedEOSTokenLogitsProcessor(len(prompt) + params.max_tokens, END)
        )
    if params.temperature:
        after.append(transformers.TemperatureLogitsWarper(params.temperature))
    if params.top_k > 0:
        after.append(transformers.TopKLogitsWarper(params.top_k))
    if params.top_p < 1:
        after.append(transformers.TopPLogitsWarper(params.top_p))
    if params.min_p:
        after.append(transformers.MinPLogitsWarper(params.min_p))

    logits = transformers.LogitsProcessorList(before)(ids, logits)
    for token, uses in Counter(answer).items():
        logits[0, token] -= uses * params.frequency_penalty + params.presence_penalty
    return transformers.LogitsProcessorList(after)(ids, logits)[0]


def next_token(logits, prompt, answer, params):
    """What follows `answer`, given the model's raw logits there."""
    logits = _processed(logits, prompt, answer, params)
    if params.temperature:
        draw = (params.seed, len(prompt) + len(answer))
        logits = logits + gumbel_noise([draw], len(logits), logits.device)[0]
    return int(logits.argmax())


def generate(model, prompt, params):
    answer, stops = [], {*params.stop_token_ids, *([] if params.ignore_eos else [END])}
    while len(answer) < params.max_tokens and not stops & set(answer[-1:]):
        answer.append(next_token(raw_logits(model, prompt + answer)[-1], prompt, answer, params))
    return answer

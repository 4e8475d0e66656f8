"""Writing a text under a constraint without a model, by its masks alone."""

import json
import tempfile
from decimal import Decimal
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import jsonschema
import numpy as np

from redraft import SamplingParams
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.inputs.encoding import Encoded
from redraft.runtime.inputs.prompts import _make_constraint
from redraft.runtime.thinking import Thinking
from tests.support import tiny

# Tokens that span the parts of a text, as a real vocabulary's do.
PIECES = [
    '"a"',
    '"a":',
    'a":',
    '", "',
    '"}',
    "\\u",
    '"\\',
    "00",
    "678",
    "789",
    ">\n",
    ">7",
    "<th",
    "ink>",
]


@cache
def tokenizer():
    inner = tiny.byte_tokenizer(tiny.TEMPLATE + "{# </think> #}")
    inner.add_tokens(PIECES)
    return Tokenizer(Path(tempfile.gettempdir()), inner)


def start(thinking=Thinking(), **constraint):  # noqa: B008
    manifest = SimpleNamespace(vocab_size=tokenizer().size, end_tokens=[tiny.END])
    prompt, params = Encoded([], True, thinking, b""), SamplingParams(**constraint)
    return _make_constraint(*constraint, prompt, params, manifest, tokenizer(), None)


def allowed(place):
    bits = np.unpackbits(np.frombuffer(place.mask(), np.uint8), bitorder="little")
    return np.flatnonzero(bits[: place.vocab_size]).tolist()


def steered(place, wanted, rng, most=150, stops=False):
    """A model that writes `wanted` as far as it may, and is otherwise random. None if it does not
    come to an end. One that `stops` ends its text as soon as it has written that."""
    spellings, text, rest = place.start.vocabulary.spellings, b"", wanted.encode()
    for _ in range(most):
        tokens = allowed(place)
        fitting = [t for t in tokens if t != tiny.END and rest.startswith(spellings[t])]
        closing = [t for t in tokens if t == tiny.END or spellings[t] in (b'"', b"}", b"]")]
        if stops and not rest and tiny.END in tokens:
            return text.decode()
        if not tokens:
            return None
        token = rng.choice(fitting or (closing if closing and rng.random() < 0.6 else tokens))
        if token == tiny.END:
            return text.decode()
        place, text = place.take(token), text + spellings[token]
        rest = rest[len(spellings[token]) :]
    return None


def check_valid(text, schema):
    """With exact numbers, and no repeated key."""

    def once(pairs):
        assert len(dict(pairs)) == len(pairs), text
        return dict(pairs)

    def exact(digits):
        value = Decimal(digits)
        return int(value) if value.adjusted() < 40 and value == value.to_integral_value() else value

    instance = json.loads(text, parse_float=exact, object_pairs_hook=once)
    exactly = json.loads(json.dumps(schema), parse_float=exact)
    validator = jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)
    validator(exactly, format_checker=jsonschema.FormatChecker(["date", "uuid", "ipv4"])).validate(
        instance
    )

"""Compiling a request's constraint with llguidance, within limits, while its caller waits.

llguidance is native code, which can neither be stopped nor kept from overflowing its stack. So each
new grammar is first tried in a process of its own.
"""

import json
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import BusyError, OptionError
from redraft.format.manifest import Manifest
from redraft.runtime.constraints.constraint import LONGEST_FORCED, fault_of
from redraft.runtime.constraints.json_rules import JsonRules
from redraft.runtime.constraints.schemas import enforce
from redraft.runtime.constraints.vocabulary import Vocabulary

MAX_CHARACTERS = 256_000
MAX_SECONDS = 5  # of the processor's, for the trial. The real compilation takes as long again
MAX_BYTES = 512_000_000
MAX_AT_ONCE = 16
_PATIENCE = 6  # times MAX_SECONDS by the clock, since a trial yields to all other work
_WAIT_FOR_A_TURN = 1.0  # seconds
_REMEMBERED = 64
_LONGEST_REASON = 400
# An object with n optional properties needs 4n items in a row.
_LIMITS: dict[str, Any] = {
    "verbose_errors": False,
    "max_items_in_row": 8200,
    "step_max_items": 200_000,
}
_TEMPERATURE = re.compile(r"^\s*\w+\[[^\]\n]*\btemperature\s*=", re.MULTILINE)

_by_tokenizer: WeakKeyDictionary[Tokenizer, "_Compiler"] = WeakKeyDictionary()
_making = threading.Lock()
_turns = threading.Semaphore(MAX_AT_ONCE)


class Compiled(NamedTuple):
    matcher: LLMatcher
    vocabulary: Vocabulary
    rules: JsonRules | None  # for a JSON schema


def compile_constraint(name: str, value: Any, tokenizer: Tokenizer, manifest: Manifest) -> Compiled:
    """`name` is the field of SamplingParams."""
    text = _as_text(name, value)
    with _making:
        if tokenizer not in _by_tokenizer:
            _by_tokenizer[tokenizer] = _Compiler(
                tokenizer, manifest.vocab_size, manifest.end_tokens
            )
        job = _by_tokenizer[tokenizer].job(name, text)
    with job.lock:  # so that repeats share one compilation
        outcome = job.run()
    if isinstance(outcome, str):
        raise OptionError(outcome)
    return outcome._replace(matcher=outcome.matcher.deep_copy())


def _as_text(name: str, value: Any) -> str:
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        text.encode()
    except (TypeError, ValueError, RecursionError) as cause:
        raise OptionError(f"{name} is not valid JSON or text ({cause}). Correct it.") from None
    if len(text) > MAX_CHARACTERS:
        raise OptionError(
            f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."
        )
    return text


class _Compiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, end_tokens: Sequence[int]) -> None:
        try:
            if not end_tokens:
                raise ValueError("it has no end token")
            size = max(vocab_size, tokenizer.size)
            vocabulary = Vocabulary(tokenizer.pipeline(), size, end_tokens)
        except ValueError as cause:
            raise OptionError(
                f"This model's tokenizer cannot be used with a constraint: {_reason(cause)}. "
                "Leave the constraint out."
            ) from cause
        self.job = lru_cache(_REMEMBERED)(lambda name, text: _Job(name, text, vocabulary))


class _Job:
    def __init__(self, name: str, text: str, vocabulary: Vocabulary) -> None:
        self._name = name
        self._text = text
        self._vocabulary = vocabulary
        self._outcome: Compiled | str | None = None
        self.lock = threading.Lock()

    def run(self) -> Compiled | str:
        """The matcher, or why there is none."""
        if self._outcome is None:
            if not _turns.acquire(timeout=_WAIT_FOR_A_TURN):
                raise _busy()
            try:
                self._outcome = self._compile()
            except OptionError as refusal:
                self._outcome = str(refusal)
            except (ValueError, RecursionError) as cause:
                self._outcome = f"{self._name} cannot be used: {_reason(cause)}. Change it."
            finally:
                _turns.release()
        return self._outcome

    def _compile(self) -> Compiled:
        text, rules = self._text, None
        if self._name == "json_schema":
            schema, rules = enforce(json.loads(text))
            text = json.dumps(schema)
        elif self._name == "choice":
            spelt = (json.dumps(choice, ensure_ascii=False) for choice in json.loads(text))
            text = f"start: {' | '.join(spelt)}"
        elif self._name == "grammar" and _TEMPERATURE.search(text):
            raise ValueError("a rule's temperature is not supported")
        grammar = _tried("lark" if self._name == "choice" else self._name, text)
        limits = LLParserLimits(**_LIMITS)
        matcher = LLMatcher(self._vocabulary.tokenizer, grammar, log_level=0, limits=limits)
        for fault in filter(None, [_first_fault(matcher), *matcher.get_grammar_warnings()]):
            raise ValueError(fault)
        return Compiled(matcher, self._vocabulary, rules)


def _tried(form: str, text: str) -> str:
    """The grammar as llguidance takes it, once a child has compiled it and lived."""
    job = {"format": form, "text": text, "limits": _LIMITS, "longest_forced": LONGEST_FORCED}
    job |= {"memory": MAX_BYTES, "seconds": MAX_SECONDS}
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("trial.py"))],
            input=json.dumps(job).encode(),
            capture_output=True,
            timeout=_PATIENCE * MAX_SECONDS,
            start_new_session=True,  # so that a signal to the server does not fail a request
        )
    except subprocess.TimeoutExpired:
        raise _busy() from None
    if child.returncode in (-signal.SIGXCPU, -signal.SIGKILL):
        raise ValueError(f"it takes over {MAX_SECONDS} s to compile")
    if b"memory allocation" in child.stderr or b"MemoryError" in child.stderr:
        raise ValueError(f"it takes over {MAX_BYTES // 10**6} MB to compile")
    if child.returncode == -signal.SIGSEGV:
        raise ValueError("its rules or references are nested too deeply")
    if not child.stdout:
        raise ValueError(f"llguidance stopped with status {child.returncode}")
    outcome = json.loads(child.stdout)
    if "fault" in outcome:
        raise ValueError(outcome["fault"])
    return outcome["grammar"]


def _first_fault(matcher: LLMatcher) -> str:
    """Some faults show only at the first token. A rollback finds the rules that would take
    text back or count tokens, which a stream and a tree do not allow."""
    trial = matcher.deep_copy()
    if fault := fault_of(trial):
        return fault
    allowed = np.unpackbits(np.frombuffer(trial.compute_bitmask(), np.uint8), bitorder="little")
    trial.rollback(trial.try_consume_tokens([int(allowed.argmax())]))
    return fault_of(trial)


def _busy() -> BusyError:
    return BusyError("Too many new constraints are being compiled at once. Try again shortly.")


def _reason(cause: Exception) -> str:
    return " ".join(str(cause).split())[:_LONGEST_REASON].rstrip(".")

"""Compiling a request's constraint with llguidance, within limits, while its caller waits.

llguidance is native code, which can neither be stopped nor kept from overflowing its stack. So each
new grammar is first tried in a process of its own, which runs trial.py.
"""

import json
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import BusyError, OptionError
from redraft.format.manifest import Manifest
from redraft.runtime.constraints.constraint import LONGEST_FORCED, LONGEST_REASON, fault_of
from redraft.runtime.constraints.json_rules import JsonRules
from redraft.runtime.constraints.schemas import enforce
from redraft.runtime.constraints.vocabulary import Vocabulary

MAX_CHARACTERS = 256_000
MAX_SECONDS = 5  # of CPU time, for the trial. The real compilation takes as long again
MAX_BYTES = 512_000_000  # of memory, for the trial
MAX_AT_ONCE = 16  # compilations
_WALL_CLOCK_FACTOR = 6  # times MAX_SECONDS, since a trial yields to all other work
_SECONDS_TO_WAIT_FOR_A_TURN = 1.0
_CACHED_GRAMMARS = 64  # for each tokenizer
_PARSER_LIMITS: dict[str, Any] = {
    "verbose_errors": False,
    "max_items_in_row": 8200,  # an object with n optional properties needs 4n
    "step_max_items": 200_000,
}
_RULE_WITH_TEMPERATURE = re.compile(r"^\s*\w+\[[^\]\n]*\btemperature\s*=", re.MULTILINE)

# For each tokenizer, a cached function from a constraint's name and text to its compilation.
_caches: WeakKeyDictionary[Tokenizer, Callable[[str, str], "_Compilation"]] = WeakKeyDictionary()
_caches_lock = threading.Lock()
_turns = threading.Semaphore(MAX_AT_ONCE)


class CompiledGrammar(NamedTuple):
    matcher: LLMatcher  # at the start of the text
    vocabulary: Vocabulary
    rules: JsonRules | None  # that the host must enforce, for a JSON schema


def compile_constraint(
    name: str, value: Any, tokenizer: Tokenizer, manifest: Manifest
) -> CompiledGrammar:
    """`name` is the field of SamplingParams that holds `value`. The matcher is the caller's own."""
    text = _as_text(name, value)
    with _caches_lock:
        if tokenizer not in _caches:
            new_compilation = partial(_Compilation, vocabulary=_vocabulary_of(tokenizer, manifest))
            _caches[tokenizer] = lru_cache(_CACHED_GRAMMARS)(new_compilation)
        compilation = _caches[tokenizer](name, text)
    grammar = compilation.result()
    return grammar._replace(matcher=grammar.matcher.deep_copy())


def _as_text(name: str, value: Any) -> str:
    try:
        text = value if isinstance(value, str) else json.dumps(value, allow_nan=False)
        text.encode()  # which refuses a lone surrogate
    except (TypeError, ValueError, RecursionError) as cause:
        raise OptionError(
            f"{name} is not valid JSON or text ({cause}). Correct it.", param=name
        ) from None
    if len(text) > MAX_CHARACTERS:
        raise OptionError(
            f"{name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}. "
            "Shorten it.",
            param=name,
        )
    return text


def _vocabulary_of(tokenizer: Tokenizer, manifest: Manifest) -> Vocabulary:
    try:
        if not manifest.end_tokens:
            raise ValueError("it has no end token")
        size = max(manifest.vocab_size, tokenizer.size)
        return Vocabulary(tokenizer.pipeline(), size, manifest.end_tokens)
    except ValueError as cause:
        raise OptionError(
            f"This model's tokenizer cannot be used with a constraint: {_reason(cause)}. "
            "Leave the constraint out."
        ) from cause


class _Compilation:
    """One constraint, which is compiled once for all the requests that have it."""

    def __init__(self, name: str, text: str, vocabulary: Vocabulary) -> None:
        self._name = name
        self._text = text
        self._vocabulary = vocabulary
        self._lock = threading.Lock()
        self._outcome: CompiledGrammar | str | None = None  # a string is a refusal's message

    def result(self) -> CompiledGrammar:
        """The grammar, or an OptionError. Both are remembered, but a BusyError is not."""
        with self._lock:
            if self._outcome is None:
                self._outcome = self._compile_in_turn()
        if isinstance(self._outcome, str):
            raise OptionError(self._outcome, param=self._name)
        return self._outcome

    def _compile_in_turn(self) -> CompiledGrammar | str:
        if not _turns.acquire(timeout=_SECONDS_TO_WAIT_FOR_A_TURN):
            raise _busy()
        try:
            return self._compile()
        except OptionError as refusal:
            return str(refusal)
        except (ValueError, RecursionError) as cause:
            return f"{self._name} cannot be used: {_reason(cause)}. Change it."
        finally:
            _turns.release()

    def _compile(self) -> CompiledGrammar:
        source_format = self._name
        source = self._text
        rules = None
        if self._name == "json_schema":
            schema, rules = enforce(json.loads(self._text))
            source = json.dumps(schema)
        elif self._name == "choice":
            literals = [json.dumps(choice, ensure_ascii=False) for choice in json.loads(self._text)]
            source_format = "lark"
            source = f"start: {' | '.join(literals)}"
        elif self._name == "grammar" and _RULE_WITH_TEMPERATURE.search(self._text):
            raise ValueError("a rule's temperature is not supported")

        grammar = _try_in_child(source_format, source)
        limits = LLParserLimits(**_PARSER_LIMITS)
        matcher = LLMatcher(self._vocabulary.tokenizer, grammar, log_level=0, limits=limits)
        for problem in (_fault_at_first_token(matcher), *matcher.get_grammar_warnings()):
            if problem:
                raise ValueError(problem)
        return CompiledGrammar(matcher, self._vocabulary, rules)


def _try_in_child(source_format: str, source: str) -> str:
    """Return the grammar as llguidance takes it, once a child has compiled it and survived."""
    job = {
        "format": source_format,
        "text": source,
        "limits": _PARSER_LIMITS,
        "longest_forced": LONGEST_FORCED,
        "memory": MAX_BYTES,
        "seconds": MAX_SECONDS,
    }
    try:
        child = subprocess.run(
            [sys.executable, "-P", str(Path(__file__).with_name("trial.py"))],
            input=json.dumps(job).encode(),
            capture_output=True,
            timeout=_WALL_CLOCK_FACTOR * MAX_SECONDS,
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


def _fault_at_first_token(matcher: LLMatcher) -> str:
    """What goes wrong when a copy takes one token and rolls it back. Empty if nothing does.

    The rollback fails for rules that take text back or count tokens, which neither a stream nor a
    tree can allow.
    """
    copy = matcher.deep_copy()
    if fault := fault_of(copy):
        return fault
    allowed = np.unpackbits(np.frombuffer(copy.compute_bitmask(), np.uint8), bitorder="little")
    consumed = copy.try_consume_tokens([int(allowed.argmax())])
    copy.rollback(consumed)
    return fault_of(copy)


def _busy() -> BusyError:
    return BusyError("Too many new constraints are being compiled at once. Try again shortly.")


def _reason(cause: Exception) -> str:
    """An error's message on one short line, to go inside a sentence."""
    return " ".join(str(cause).split())[:LONGEST_REASON].rstrip(".")

"""The public face of the runtime."""

import asyncio
import math
import os
import threading
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Self

from redraft import checks
from redraft.errors import EngineError, GenerationError, OptionError, PromptError, RedraftError
from redraft.format.paths import user_path
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.inputs.encoding import Prompt, encode
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.outputs.results import Chunk, Completion
from redraft.runtime.params import SamplingParams
from redraft.runtime.request import Request


class Engine:
    """A built engine, loaded. Threads may share it: their requests share its batch."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = user_path(folder)
        self._core: EngineCore | None = EngineCore.open(self._folder)
        self._stepping, self._stepped = threading.Lock(), threading.Condition()
        # Coroutines all await the same step, which this thread takes. It starts when first needed.
        self._step_thread = ThreadPoolExecutor(1, thread_name_prefix="redraft-astream")
        self._awaited_step: Future[None] | None = None

    @property
    def max_seq_len(self) -> int:
        """The most tokens that a prompt and its completion may have together."""
        return self._open_core().manifest.max_seq_len

    def tokenize(self, prompt: Prompt) -> list[int]:
        """A prompt's ids, as the engine would read it. It need not fit in `max_seq_len`."""
        core = self._open_core()
        return encode(prompt, core.manifest, core.tokenizer, must_fit=False).tokens

    def generate(
        self,
        prompts: str | Mapping[str, Any] | Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        quiet: bool = False,
    ) -> list[Completion]:
        """Complete every prompt, and return the results in order.

        If one fails, the others finish first, and are the `results` of the GenerationError.
        A KeyboardInterrupt has `results` too, with None for each prompt that had not finished.
        With several prompts a terminal shows a progress bar, unless `quiet`.
        """
        requests = self._requests(prompts, params)
        reporter = Reporter(checks.flag("quiet", quiet) or len(requests) < 2, bars_only=True)
        try:
            with self._submitted(requests), reporter.task("Generating", len(requests)) as advance:
                for request in requests:
                    self._run_until(request, math.inf)
                    advance(1)
        except BaseException as interruption:
            vars(interruption)["results"] = results = _results(requests)
            if finished := sum(result is not None for result in results):
                interruption.add_note(f"Its `results` has the {finished} that had finished.")
            raise
        results = _results(requests)
        for index, request in enumerate(requests):
            if request.error:
                which = f"Prompt {index}: " if len(requests) > 1 else ""
                raise GenerationError(
                    f"{which}{explained(request.error)}", results
                ) from request.error.__cause__
        return [result for result in results if result]

    def stream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> Generator[Chunk, None, None]:
        """Yield one prompt's completion as it is made. Closing the generator frees its slot."""
        (request,) = self._requests([prompt], params)
        return self._chunks(request)

    async def astream(
        self, prompt: Prompt, params: SamplingParams | None = None
    ) -> AsyncGenerator[Chunk, None]:
        """`stream` for asyncio. The event loop never waits for the engine or for a grammar."""
        (request,) = await asyncio.to_thread(self._requests, [prompt], params)
        with self._submitted([request]):
            for index in range(max(request.max_tokens, 1)):
                while index == len(request.chunks) and not request.done:
                    # Shielded, so that a task that is cancelled does not cancel the others' step.
                    await asyncio.shield(asyncio.wrap_future(self._next_step()))
                if index == len(request.chunks):
                    break
                yield request.chunks[index]
        _raise_failure(request)

    def close(self) -> None:
        """Release the engine's memory."""
        core, self._core = self._core, None  # first, so that no thread begins another step
        if core is not None:
            with self._stepping:
                core.close()
            self._wake()
            self._step_thread.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _requests(
        self,
        prompts: str | Mapping[str, Any] | Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None,
    ) -> list[Request]:
        core = self._open_core()
        if not isinstance(prompts, Iterable) or isinstance(prompts, bytes):
            raise PromptError(f"generate takes a list of prompts, not a {type(prompts).__name__}.")
        listed = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        if not isinstance(params, list | tuple):
            params = [SamplingParams() if params is None else params] * len(listed)  # type: ignore[list-item]
        if len(params) != len(listed):
            raise OptionError(
                f"There are {len(listed)} prompts and {len(params)} SamplingParams. "
                "Give one for all, or one for each."
            )
        requests = []
        for index, (prompt, own) in enumerate(zip(listed, params, strict=True)):
            try:
                requests.append(
                    make_request(prompt, own, core.manifest, core.tokenizer, self._folder)
                )
            except (OptionError, PromptError) as mistake:
                if len(listed) == 1:
                    raise
                raise type(mistake)(f"Prompt {index}: {mistake}") from None
        return requests

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        with self._submitted([request]):
            for index in range(max(request.max_tokens, 1)):
                self._run_until(request, index + 1)
                if index == len(request.chunks):
                    break
                yield request.chunks[index]
        _raise_failure(request)

    @contextmanager
    def _submitted(self, requests: Sequence[Request]) -> Iterator[None]:
        core = self._open_core()
        try:
            for request in requests:
                core.add(request)
            yield
        finally:
            for request in requests:
                core.abort(request)
            self._wake()  # in case Ctrl-C came between a step and its waking of the others

    def _run_until(self, request: Request, tokens: float) -> None:
        """Take steps, for everyone's requests, unless another thread's steps bring the tokens."""

        def is_ready() -> bool:
            return len(request.chunks) >= tokens or request.done

        while not is_ready():
            with self._stepped:
                self._stepped.wait_for(lambda: is_ready() or not self._stepping.locked())
            if is_ready():
                return
            self._step()

    def _next_step(self) -> Future[None]:
        with self._stepped:
            self._open_core()
            if self._awaited_step is None or self._awaited_step.done():
                self._awaited_step = self._step_thread.submit(self._step_or_wait)
            return self._awaited_step

    def _step_or_wait(self) -> None:
        with self._stepped:
            if self._stepping.locked():
                self._stepped.wait()
                return
        self._step()

    def _step(self) -> None:
        try:
            with self._stepping:
                self._open_core().step()
        finally:
            self._wake()

    def _wake(self) -> None:
        with self._stepped:
            self._stepped.notify_all()

    def _open_core(self) -> EngineCore:
        if (core := self._core) is None:
            raise EngineError("This engine is closed. Open a new redraft.Engine.")
        return core


def _results(requests: Sequence[Request]) -> list[Completion | None]:
    return [r.completion() if r.finished and not r.error else None for r in requests]


def _raise_failure(request: Request) -> None:
    if request.error:
        raise GenerationError(explained(request.error)) from request.error.__cause__


def explained(error: Exception) -> str:
    """With our own advice on its cause, which a server's clients are not shown."""
    return f"{error} {error.__cause__}" if isinstance(error.__cause__, RedraftError) else str(error)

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
from redraft.errors import (
    EngineError,
    GenerationError,
    InputError,
    OptionError,
    PromptError,
    RedraftError,
)
from redraft.format.paths import user_path
from redraft.progress import Reporter
from redraft.runtime.core import EngineCore
from redraft.runtime.inputs.encoding import Prompt, encode
from redraft.runtime.inputs.prompts import make_request
from redraft.runtime.outputs.results import Chunk, Completion
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.params import SamplingParams
from redraft.runtime.request import Request


class Engine:
    """A built engine, loaded. Threads may share it: their requests share its batch."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = user_path(folder)
        self._core: EngineCore | None = EngineCore.open(self._folder)
        self._stepping = threading.Lock()  # held by the thread that is taking a step
        self._stepped = threading.Condition()  # on which the other threads wait for it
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
        is_quiet = checks.flag("quiet", quiet) or len(requests) < 2
        reporter = Reporter(is_quiet, bars_only=True)
        streams: Sequence[OutputStream] = ()
        try:
            with (
                self._submitted(requests) as streams,
                reporter.task("Generating", len(requests)) as advance,
            ):
                for stream in streams:
                    self._run_until(stream, chunks=math.inf)
                    advance(1)
        except BaseException as interruption:
            results = _results(streams) if streams else [None] * len(requests)
            vars(interruption)["results"] = results
            if finished := sum(result is not None for result in results):
                interruption.add_note(f"Its `results` has the {finished} that had finished.")
            raise
        for index, stream in enumerate(streams):
            if stream.error:
                which = f"Prompt {index}: " if len(streams) > 1 else ""
                message = which + explained(stream.error)
                raise GenerationError(message, _results(streams)) from stream.error.__cause__
        return [stream.completion() for stream in streams]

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
        with self._submitted([request]) as (stream,):
            sent = 0
            while True:
                while not _is_ready(stream, chunks=sent + 1):
                    # Shielded, so that a task that is cancelled does not cancel the others' step.
                    await asyncio.shield(asyncio.wrap_future(self._next_step()))
                chunks = stream.chunks(start=sent)
                if not chunks:
                    break
                sent += len(chunks)
                for chunk in chunks:
                    yield chunk
        _raise_failure(stream)

    def close(self) -> None:
        """Release the engine's memory."""
        core = self._core
        self._core = None  # first, so that no thread begins another step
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
        prompt_list = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        params_list = _one_for_each(params, len(prompt_list))
        requests = []
        for index, prompt in enumerate(prompt_list):
            try:
                request = make_request(
                    prompt, params_list[index], core.manifest, core.tokenizer, self._folder
                )
            except InputError as mistake:
                if len(prompt_list) == 1:
                    raise
                raise type(mistake)(f"Prompt {index}: {mistake}") from None
            requests.append(request)
        return requests

    def _chunks(self, request: Request) -> Generator[Chunk, None, None]:
        with self._submitted([request]) as (stream,):
            sent = 0
            while True:
                self._run_until(stream, chunks=sent + 1)
                chunks = stream.chunks(start=sent)
                if not chunks:
                    break
                sent += len(chunks)
                yield from chunks
        _raise_failure(stream)

    @contextmanager
    def _submitted(self, requests: Sequence[Request]) -> Iterator[list[OutputStream]]:
        """Add the requests, and at the end abort those that have not finished."""
        core = self._open_core()
        streams = []
        try:
            for request in requests:
                streams.append(core.add(request))
            yield streams
        finally:
            for stream in streams:
                core.abort(stream)
            self._wake()  # in case Ctrl-C came between a step and its waking of the others

    def _run_until(self, stream: OutputStream, chunks: float) -> None:
        """Take steps, for everyone's requests, unless another thread's steps bring the chunks."""

        def can_go_on() -> bool:
            return _is_ready(stream, chunks) or not self._stepping.locked()

        while not _is_ready(stream, chunks):
            with self._stepped:
                self._stepped.wait_for(can_go_on)
            if not _is_ready(stream, chunks):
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


def _one_for_each(params: Any, prompts: int) -> Sequence[SamplingParams]:
    if not isinstance(params, list | tuple):
        return [SamplingParams() if params is None else params] * prompts
    if len(params) != prompts:
        raise OptionError(
            f"There are {prompts} prompts and {len(params)} SamplingParams. "
            "Give one for all, or one for each."
        )
    return params


def _is_ready(stream: OutputStream, chunks: float) -> bool:
    return stream.chunk_count >= chunks or stream.done


def _results(streams: Sequence[OutputStream]) -> list[Completion | None]:
    return [stream.completion() if stream.finished else None for stream in streams]


def _raise_failure(stream: OutputStream) -> None:
    if stream.error:
        raise GenerationError(explained(stream.error)) from stream.error.__cause__


def explained(error: Exception) -> str:
    """The error, with our own advice on its cause, which a server's clients are not shown."""
    return f"{error} {error.__cause__}" if isinstance(error.__cause__, RedraftError) else str(error)

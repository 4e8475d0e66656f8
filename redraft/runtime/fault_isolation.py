"""Finding which request of a batch makes a step fail."""

from collections.abc import Iterable, Sequence

from redraft.errors import GenerationError
from redraft.runtime.request_state import RequestState

_MAX_FAILURES_ALONE = 2  # a single failure may be the device's


class FaultIsolation:
    """The requests of a failed call become suspects, and rejoin the batch one at a time.

    A decode step that works clears a suspect. One that is still a suspect when a call fails again
    goes first, and so runs alone. Only a request that fails alone is ended.
    """

    def __init__(self) -> None:
        # How often each suspect has failed alone, in the order in which they are tried.
        self._suspects: dict[RequestState, int] = {}

    def record_failure(self, involved: Sequence[RequestState], cause: Exception) -> None:
        repeaters = [request for request in involved if request in self._suspects]
        order = (*repeaters, *involved, *self._suspects)
        self._suspects = {request: self._suspects.get(request, 0) for request in order}
        if len(involved) > 1:
            return
        (request,) = involved
        self._suspects[request] += 1
        if self._suspects[request] >= _MAX_FAILURES_ALONE and not request.done:
            message = f"The engine failed twice on this request ({type(cause).__name__})."
            request.stream.fail(GenerationError(message), cause)

    def clear(self, requests: Iterable[RequestState]) -> None:
        if not self._suspects:
            return
        for request in requests:
            self._suspects.pop(request, None)

    def most_admitted(self, running: Iterable[RequestState]) -> int | None:
        """How many requests may join the batch now, or None if any number may."""
        if not self._suspects:
            return None
        has_suspect = any(request in self._suspects and not request.done for request in running)
        return 0 if has_suspect else 1

    def suspects_first(self, requests: Iterable[RequestState]) -> list[RequestState]:
        places = {request: place for place, request in enumerate(self._suspects)}
        return sorted(requests, key=lambda request: places.get(request, len(places)))

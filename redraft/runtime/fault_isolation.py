"""Finding which request of a batch makes a step fail."""

from collections.abc import Iterable, Sequence

from redraft.errors import GenerationError
from redraft.runtime.request import Request

_STRIKES = 2  # one failure may be the device's


class FaultIsolation:
    """The requests of a failed call rejoin the batch one at a time, and each is cleared by a decode
    step that works. One that is still a suspect when a call fails goes first, and so runs alone.
    Only a request that fails alone is ended."""

    def __init__(self) -> None:
        self._strikes: dict[Request, int] = {}  # in the order that they are tried in

    def accuse(self, involved: Sequence[Request], cause: Exception) -> None:
        on_trial = [request for request in involved if request in self._strikes]
        order = (*on_trial, *involved, *self._strikes)
        self._strikes = {request: self._strikes.get(request, 0) for request in order}
        if len(involved) == 1:
            self._strikes[culprit := involved[0]] += 1
            if self._strikes[culprit] >= _STRIKES and not culprit.done:
                message = f"The engine failed twice on this request ({type(cause).__name__})."
                culprit.fail(GenerationError(message), cause)

    def clear(self, requests: Iterable[Request]) -> None:
        for request in requests if self._strikes else ():
            self._strikes.pop(request, None)

    def among(self, requests: Iterable[Request]) -> bool:
        return bool(self._strikes) and any(request in self._strikes for request in requests)

    def first(self, requests: Iterable[Request]) -> list[Request]:
        """`requests`, with the suspects moved to the front."""
        places = {request: place for place, request in enumerate(self._strikes)}
        return sorted(requests, key=lambda request: places.get(request, len(places)))

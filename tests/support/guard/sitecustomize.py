"""For every Python process of a Ray: block, and note, any call past this machine."""

import os
import sys

_LOCAL_HOSTS = (None, "", "127.0.0.1", "localhost", "::1")


def _check(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in _LOCAL_HOSTS:
        with open(os.environ["STRAY_CALLS"], "a") as log:  # noqa: PTH123
            print(event, host, sys.argv[0], file=log)
        raise PermissionError(host)


sys.addaudithook(_check)

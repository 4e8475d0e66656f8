"""Keeping other libraries' warnings out of our output."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_LOGGERS = (
    "transformers",
    "huggingface_hub",
    "torch.onnx",
    "torch.export",
    "onnxscript",
    "onnx_ir",
)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Silence warnings for a while; the caller's own settings come back afterwards."""
    loggers = [logging.getLogger(name) for name in _LOGGERS]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)

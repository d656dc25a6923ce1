"""What a kernel wants its report to say. It logs that to `kernvet.notes`, and so needs no import of the harness."""

import contextlib
import logging
from collections.abc import Iterator


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.notes: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        self.notes.add(record.getMessage())


@contextlib.contextmanager
def collected_notes() -> Iterator[set[str]]:
    logger, collector = logging.getLogger("kernvet.notes"), _Collector()
    if logger.level != logging.INFO:  # setting it clears the cache of every logger
        logger.setLevel(logging.INFO)
    logger.propagate = logger.disabled = False  # a framework's `dictConfig` disables the loggers that it finds
    logger.addHandler(collector)
    try:
        yield collector.notes
    finally:
        logger.removeHandler(collector)

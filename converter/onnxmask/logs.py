"""The package's one logger. Steps, phases and passes are logged at INFO, and rewrites and declines at DEBUG."""

import contextlib
import logging
import time
from collections.abc import Iterator

from onnxmask.errors import sanitize_text

logger = logging.getLogger("onnxmask")


def _sanitize_record(record: logging.LogRecord) -> bool:
    """Escape control characters in the message of `record`, which may contain names from a model."""
    record.msg, record.args = sanitize_text(record.getMessage()), ()
    return True


logger.addFilter(_sanitize_record)


def get_elapsed_ms(start_time: float) -> float:
    """Return the milliseconds since `start_time`, a value of `time.perf_counter`."""
    return 1000 * (time.perf_counter() - start_time)


@contextlib.contextmanager
def log_duration(description: str) -> Iterator[None]:
    """Log the start and the duration of the step that `description` names."""
    logger.info("%s: started", description)
    start_time = time.perf_counter()
    yield
    logger.info("%s: done in %.1f ms", description, get_elapsed_ms(start_time))


def log_to_stderr() -> None:
    """Print every record on stderr, after the number of seconds since this call."""
    start_time = time.time()

    class ElapsedTimeFormatter(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return f"[{record.created - start_time:7.3f} s] {record.getMessage()}"

    handler = logging.StreamHandler()
    handler.setFormatter(ElapsedTimeFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.propagate = False

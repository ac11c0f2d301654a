"""Makes Ctrl-C end any command with status 130, even if a library swallows or replaces the KeyboardInterrupt."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

INTERRUPTED_STATUS = 130
_GRACE_SECONDS = 1.5  # for the command to unwind and remove its temporary files
_SHOW_CURSOR = b"\x1b[?25h\n"

_interrupted = threading.Event()


def _exit_immediately() -> NoReturn:
    """Exit without cleanup, since native code may still be running and would crash during interpreter shutdown."""
    with contextlib.suppress(OSError):
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR)
        os.write(2, b"error: interrupted\n")
    os._exit(INTERRUPTED_STATUS)


def _raise_once(*_: object) -> None:
    if not _interrupted.is_set():
        _interrupted.set()
        raise KeyboardInterrupt


def _watch_signals(signals: socket.socket) -> None:
    """Exit shortly after SIGINT arrives on `signals`, in case the main thread does not.

    Python handles no signal while onnxruntime runs a model, and discards an exception raised in a callback.
    """
    while signals.recv(1) != bytes([signal.SIGINT]):
        pass
    time.sleep(_GRACE_SECONDS)
    _exit_immediately()


def exit_if_interrupted() -> None:
    """Exit if Ctrl-C was pressed. Call this before reporting an error, which the interrupt may have caused."""
    if _interrupted.is_set():
        _exit_immediately()


@contextlib.contextmanager
def exit_on_interrupt() -> Iterator[None]:
    """Exit on Ctrl-C for the rest of the process, unless the process was started with SIGINT ignored."""
    try:
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, _raise_once)
            receiver, sender = socket.socketpair()
            sender.setblocking(False)
            signal.set_wakeup_fd(sender.detach())
            threading.Thread(target=_watch_signals, args=[receiver], daemon=True).start()
        yield
    except KeyboardInterrupt:
        _exit_immediately()
    finally:
        if signal.getsignal(signal.SIGINT) is _raise_once:
            signal.signal(signal.SIGINT, lambda *_: _exit_immediately())
        exit_if_interrupted()

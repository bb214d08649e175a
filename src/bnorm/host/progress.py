"""A line of progress on a terminal. Anywhere else, nothing is printed."""

import contextlib
import sys
from collections.abc import Callable, Iterator

_WIDTH = 20


@contextlib.contextmanager
def line(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that shows the share of the work that is done. The line is then erased."""
    stream = sys.stderr
    if stream is None or stream.closed or not stream.isatty():
        yield lambda share: None
        return
    blank = " " * len(f"bnorm: {title} [{' ' * _WIDTH}]")

    def show(share: float) -> None:
        bar = "#" * round(share * _WIDTH)
        print(f"\rbnorm: {title} [{bar:<{_WIDTH}}]", end="", file=stream, flush=True)

    try:
        yield show
    finally:
        print(f"\r{blank}\r", end="", file=stream, flush=True)

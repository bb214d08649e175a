"""A bar of progress on a terminal or in a notebook. Anywhere else, nothing is printed."""

import contextlib
import random
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def bar(title: str, total: int | None) -> Iterator[Callable[[], None]]:
    """Yield a function that counts one more step as done. The bar is then erased."""
    # Importing rich draws a random number, which a seeded script would notice.
    state = random.getstate()
    from rich.console import Console
    from rich.progress import Progress

    random.setstate(state)
    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter):
        yield lambda: None
        return
    # A thread that refreshed the bar would take a processor from what is being timed.
    with Progress(
        console=console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as shown:
        task = shown.add_task(title, total=total)
        yield lambda: shown.update(task, advance=1, refresh=True)

"""The runtime's subcommands. Each module has `add_arguments(parser)` and `run(options)`."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def seconds(text: str) -> float:
    if not 0 < float(text) <= 86_400:
        raise argparse.ArgumentTypeError(f"expected seconds above 0 and up to a day, got {text!r}")
    return float(text)


@contextmanager
def progress_bar(total: float) -> Iterator[Callable[[float, str], None]]:
    """Gives a function that takes the amount done and a caption. Without a terminal, it costs nothing."""
    if not sys.stderr.isatty():
        yield lambda done, caption: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=total)
        yield lambda done, caption: bar.update(task, completed=done, description=caption)

"""A progress bar on standard error, for work that turns out to be long."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

_T = TypeVar("_T")
_QUIET_SECONDS = 2.0


def with_progress(items: Iterable[_T], verb: str, noun: str) -> Iterator[_T]:
    total = len(items) if isinstance(items, Sized) else None
    start = time.monotonic()
    due, shown = start + _QUIET_SECONDS, False
    try:
        for done, item in enumerate(items, 1):
            yield item
            if (now := time.monotonic()) >= due or (shown and done == total):
                bar = f"[{'#' * (20 * done // total):20}] {done}/{total}" if total else done
                line = f"\r{verb} {bar} {noun}, {now - start:.0f} s"
                print(line, end="", file=sys.stderr, flush=True)
                due, shown = now + 0.5, True
    finally:
        if shown:
            print(file=sys.stderr)

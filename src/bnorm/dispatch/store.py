"""The file of stored timings: `{"version": 1, "tunings": {key: [timing, ...]}}`."""

import json
import math
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from bnorm import settings
from bnorm.host import files, process

VERSION = 1
_LOCK_SECONDS = 30
_MOST_BYTES = 64 << 20  # about 60,000 tunings


class Timing(NamedTuple):
    backend: str
    variant: str
    seconds: float | None  # None if it was rejected
    rejected: str | None = None


Tunings = dict[str, tuple[Timing, ...]]

_known: Tunings | None = None
_warned = False
_lock = process.Lock()


def path() -> Path:
    # The version is in the name too, so that two releases on one machine leave each other alone.
    return settings.cache_dir() / f"tunings-v{VERSION}.json"


def _warn(message: str) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(f"bnorm's tunings in {path()} {message}", RuntimeWarning, stacklevel=2)


def _timing(fields: dict[str, Any]) -> Timing:
    timing = Timing(**fields)
    is_timed = isinstance(timing.seconds, float) and 0 <= timing.seconds < math.inf
    is_rejected = timing.seconds is None and isinstance(timing.rejected, str)
    names_are_text = isinstance(timing.backend, str) and isinstance(timing.variant, str)
    if not (
        names_are_text and (is_timed or is_rejected) and "".join(map(str, timing)).isprintable()
    ):
        raise ValueError(f"{fields} is not a timing")
    return timing


def _read() -> Tunings | None:
    """Return the stored tunings, or None if the file is there and cannot be used."""
    try:
        if path().stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MB")
        stored = json.loads(path().read_bytes())
        if stored["version"] != VERSION:
            raise ValueError(f"its version is {stored['version']!r}, not {VERSION}")
        return {key: tuple(map(_timing, entry)) for key, entry in stored["tunings"].items()}
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        _warn(f"cannot be read, and are ignored ({type(error).__name__}: {error})")
        return None


def known() -> Tunings:
    """Return what was stored when this process first looked, and what it has measured since."""
    global _known
    with _lock:
        if _known is None:
            _known = {}
            _known.update(_read() or {})
        return _known


def add(key: str, timings: tuple[Timing, ...]) -> bool:
    """Store timings, and return whether they reached the disk. This process uses them anyway."""
    import filelock

    known()[key] = timings
    file = path()
    try:
        files.make_own_folder(file.parent)
        with filelock.FileLock(file.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            stored = _read()
            if stored is None:
                file.replace(file.with_suffix(".damaged"))
            merged = {**(stored or {}), key: timings}
            entries = {key: [t._asdict() for t in entry] for key, entry in merged.items()}
            text = json.dumps({"version": VERSION, "tunings": entries}, indent=1)
            files.write_trusted(file.resolve(), text.encode())
    except OSError as error:
        _warn(f"cannot be written, so they last only as long as this process ({error})")
        return False
    return True

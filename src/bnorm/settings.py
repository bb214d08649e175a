"""Every switch, read once from the environment and scoped by `config`."""

import contextlib
import ctypes
import logging
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

from bnorm.errors import BadTypeError, BadValueError
from bnorm.host import process

BACKENDS = ("native", "onednn", "triton", "cudnn", "sparse", "reference")
OPERATIONS = ("forward", "backward", "infer")
VARIABLES = (
    *("BNORM_PREFER", "BNORM_DISABLE", "BNORM_NUM_THREADS", "BNORM_AUTOTUNE", "BNORM_VERBOSE"),
    *("BNORM_HUGE_PAGES", "BNORM_REUSE_MB", "BNORM_CACHE_DIR", "BNORM_ONEDNN_LIBRARY"),
    "BNORM_ENABLE",  # `_bnorm_autoload` reads it.
)
_ALIASES = {"mkldnn": "onednn", "mkl-dnn": "onednn"}
_TRUE, _FALSE = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
_MOST_THREADS, _MOST_MB = 1024, 1 << 30

log = logging.getLogger("bnorm")


class Switch(NamedTuple):
    """One back end turned off, for one operation or (None) for all, and what did it."""

    backend: str
    op: str | None
    source: str


class Settings(NamedTuple):
    prefer: tuple[str, ...] = ()
    preferred_by: str = "variable"
    disable: tuple[Switch, ...] = ()
    threads: int | None = None
    autotune: bool = False
    huge_pages: bool = True
    reuse_mb: int = 512


def backend_name(value: object, source: str) -> str:
    if not isinstance(value, str):
        raise BadTypeError(f"{source} takes the names of back ends, not {value!r}")
    name = "".join(value.lower().split())
    name = _ALIASES.get(name, name)
    if name not in BACKENDS:
        raise BadValueError(f"{source} names {value!r}; the back ends are {', '.join(BACKENDS)}")
    return name


def _items(value: str | Iterable[str], source: str) -> list[str]:
    items = [value] if isinstance(value, str) or not isinstance(value, Iterable) else list(value)
    if not all(isinstance(item, str) for item in items):
        raise BadTypeError(f"{source} takes a list of names such as ['onednn'], not {value!r}")
    return [part for item in items for part in item.split(",") if part.strip()]


def _preferences(value: str | Iterable[str], source: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(backend_name(item, source) for item in _items(value, source)))


def _switches(value: str | Iterable[str], source: str) -> tuple[Switch, ...]:
    switches = []
    for item in _items(value, source):
        name, colon, op = item.partition(":")
        op = op.strip().lower()
        if colon and op not in OPERATIONS:
            raise BadValueError(
                f"{source} names {item.strip()!r}; the operations are {', '.join(OPERATIONS)}"
            )
        switches.append(Switch(backend_name(name, source), op or None, source))
    return tuple(switches)


def _whole(value: object, source: str, least: int, most: int) -> int:
    advice = f"{source} is {value!r}; use a whole number from {least} to {most}"
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise BadTypeError(advice)
    if not least <= int(value) <= most:
        raise BadValueError(advice)
    return int(value)


def _number(environ: Mapping[str, str], name: str, least: int, most: int) -> int | None:
    text = environ.get(name, "").strip()
    return _whole(int(text) if text.isdecimal() else text, name, least, most) if text else None


def _flag(environ: Mapping[str, str], name: str, default: bool = False) -> bool:
    value = environ.get(name, "").strip().lower()
    if value and value not in _TRUE + _FALSE:
        raise BadValueError(f"{name} is {environ[name]!r}; use one of {', '.join(_TRUE + _FALSE)}")
    return value in _TRUE if value else default


def _from_environment(environ: Mapping[str, str]) -> Settings:
    disable = _switches(environ.get("BNORM_DISABLE", ""), "BNORM_DISABLE")
    for name in ("MXNET_MKLDNN_ENABLED", "MXNET_ONEDNN_ENABLED"):
        if not _flag(environ, name, default=True):
            disable += (Switch("onednn", None, f"{name}=0"),)
    reuse_mb = _number(environ, "BNORM_REUSE_MB", 0, _MOST_MB)
    return Settings(
        prefer=_preferences(environ.get("BNORM_PREFER", ""), "BNORM_PREFER"),
        disable=disable,
        threads=_number(environ, "BNORM_NUM_THREADS", 1, _MOST_THREADS),
        autotune=_flag(environ, "BNORM_AUTOTUNE"),
        huge_pages=_flag(environ, "BNORM_HUGE_PAGES", default=True),
        reuse_mb=Settings().reuse_mb if reuse_mb is None else reuse_mb,
    )


def _path(name: str) -> Path | None:
    value = os.environ.get(name, "").strip()
    return Path(os.path.abspath(os.path.expanduser(value))) if value else None


def _warn_of_misspellings(environ: Mapping[str, str]) -> None:
    for name in sorted(n for n in environ if n.upper().startswith("BNORM_") and n not in VARIABLES):
        import difflib

        (nearest,) = difflib.get_close_matches(name.upper(), VARIABLES, n=1, cutoff=0)
        message = f"bnorm ignores the variable {name}. Did you mean {nearest}?"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


_warn_of_misspellings(os.environ)
_CACHE_DIR = _path("BNORM_CACHE_DIR")
ONEDNN_LIBRARY = _path("BNORM_ONEDNN_LIBRARY")
AT_START = _from_environment(os.environ)  # what holds outside any `config`


class _Block:
    """The settings of one `with` block. A thread or a task that began in it may outlive it."""

    __slots__ = ("outer", "settings")

    def __init__(self, settings: Settings, outer: "_Block | None") -> None:
        self.settings: Settings | None = settings  # It is None once the block has ended.
        self.outer = outer


_innermost = ContextVar("bnorm.settings", default=_Block(AT_START, None))  # noqa: B039


# The blocks that are open in any thread, and their count, for the front in machine code.
_open: set[_Block] = set()
open_blocks = ctypes.c_int64()
_lock = process.Lock()


def current() -> Settings:
    return _innermost.get().settings or _of_an_open_block()


def _of_an_open_block() -> Settings:
    block = _innermost.get().outer
    while block is not None:
        if found := block.settings:
            return found
        block = block.outer
    return AT_START


if _flag(os.environ, "BNORM_VERBOSE"):
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        _handler = logging.StreamHandler()
        _handler.setFormatter(logging.Formatter("bnorm: %(message)s"))
        # Once the program sets up logging, its handlers take over.
        _handler.addFilter(lambda record: not logging.root.handlers)
        log.addHandler(_handler)


def cache_dir() -> Path:
    if _CACHE_DIR is not None:
        return _CACHE_DIR
    try:
        import platformdirs
    except ModuleNotFoundError:  # a bare checkout, on a machine that can install nothing
        return Path.home() / ".cache" / "bnorm"
    return platformdirs.user_cache_path("bnorm", appauthor=False)


def config(
    *,
    prefer: str | Iterable[str] | None = None,
    disable: str | Iterable[str] | None = None,
    threads: int | None = None,
    autotune: bool | None = None,
    huge_pages: bool | None = None,
    reuse_mb: int | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Change settings inside a `with` block, for this thread or async task, until the block ends.

    A setting that is given replaces the one in force, and the others carry on.

    Args:
        prefer: The back ends to try first.
        disable: The back ends to switch off, whole ("onednn") or for one operation
            ("onednn:backward").
        threads: The number of threads for CPU kernels.
        autotune: Whether to time the back ends on each new problem.
        huge_pages: Whether to ask Linux for huge pages for large output tensors.
        reuse_mb: The most megabytes of large outputs that are kept to be written again.

    Returns:
        A context manager.

    Raises:
        bnorm.Error: If a name or a value is bad.
    """
    changes: dict[str, Any] = {}
    if prefer is not None:
        changes.update(prefer=_preferences(prefer, "config(prefer=)"), preferred_by="config")
    if disable is not None:
        changes["disable"] = _switches(disable, "config(disable=)")
    if threads is not None:
        changes["threads"] = _whole(threads, "config(threads=)", 1, _MOST_THREADS)
    if reuse_mb is not None:
        changes["reuse_mb"] = _whole(reuse_mb, "config(reuse_mb=)", 0, _MOST_MB)
    for name, flag in ("autotune", autotune), ("huge_pages", huge_pages):
        if flag is not None:
            if not isinstance(flag, bool):
                raise BadTypeError(f"config({name}=) is {flag!r}; use True or False")
            changes[name] = flag
    return changed(**changes)


def _count(change: Callable[[_Block], None], block: _Block) -> None:
    with _lock:
        change(block)
        open_blocks.value = len(_open)


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    block = _Block(current()._replace(**changes), _innermost.get())
    token = _innermost.set(block)
    try:
        _count(_open.add, block)
        yield
    finally:
        block.settings = None
        _count(_open.discard, block)
        _innermost.reset(token)

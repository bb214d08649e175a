"""The `bnorm` command."""

import os
import sys
from typing import Annotated, NoReturn

import typer

import bnorm
from bnorm import settings
from bnorm.cli import check, compare, explain, info, onnx, tune, warm
from bnorm.errors import Error, UnsupportedError
from bnorm.host.text import as_text

app = typer.Typer(
    help="Batch normalization with one definition on every back end.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # The plain help is half as long, and shows a flag as a flag.
)
_COMMANDS = (
    info.info,
    explain.explain,
    compare.compare,
    tune.tune,
    warm.warm,
    check.check,
    onnx.onnx,
)
for command in _COMMANDS:
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"bnorm {bnorm.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def _fail(*lines: str) -> NoReturn:
    sys.exit("error: " + "\n".join(map(as_text, lines)))


def _run() -> None:
    try:
        app(prog_name="bnorm")
    finally:
        sys.stdout.flush()  # A full disk shows here, and not after the status has been set.


def main() -> None:
    """Every failure is one message. `BNORM_VERBOSE=1` adds the traceback of an unexpected one."""
    for stream in sys.stdout, sys.stderr:  # The terminal's encoding may lack a layer's name.
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _run()
    except MemoryError as error:
        _fail(f"out of memory{f': {error}' if str(error) else ''}")
    except UnsupportedError as error:  # It has a line for each back end.
        _fail(*str(error).split("\n"))
    except Error as error:
        _fail(str(error))
    except OSError as error:
        # Python would try the same write again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        _fail(f"{error.filename or 'cannot write the output'}: {error.strerror or error}")
    except Exception as error:
        settings.log.info("the command failed", exc_info=error)
        _fail(f"{type(error).__name__}: {error}. Set BNORM_VERBOSE=1 to see where")

"""The `bnorm` command."""

import sys
import warnings

import typer

from bnorm.cli import check, compare, explain, info, onnx, tune, warm
from bnorm.errors import Error
from bnorm.host.text import as_text

app = typer.Typer(
    help="Batch normalization with one definition on every back end.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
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


def main() -> None:
    warnings.formatwarning = lambda message, *where, **line: f"warning: {as_text(message)}\n"
    try:
        app(prog_name="bnorm")
    except MemoryError as error:
        sys.exit(f"error: out of memory{f': {error}' if str(error) else ''}")
    except Error as error:
        sys.exit("error: " + "\n".join(map(as_text, str(error).split("\n"))))

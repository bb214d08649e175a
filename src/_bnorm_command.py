"""The `bnorm` command's entry point.

It lies outside the package so that what `import bnorm` says of a mistake in a variable comes in
one line, like any other mistake.
"""

import sys
import warnings


def _one_line(message: object, *where: object, **line: object) -> str:
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(message))
    return f"warning: {text}\n"


def main() -> None:
    warnings.formatwarning = _one_line
    try:
        from bnorm import cli
    except ValueError as error:
        if type(error).__module__ != "bnorm.errors":
            raise
        sys.exit(f"error: {error}")
    cli.main()

"""The exceptions that bnorm raises."""


class Error(Exception):
    """The base of every error that bnorm raises."""


class BadValueError(Error, ValueError):
    """An argument has the right type and a value that cannot be used."""


class BadShapeError(BadValueError, RuntimeError):
    """Arrays do not fit together. Code that was written for PyTorch expects a `RuntimeError`."""


class BadTypeError(Error, TypeError):
    """An argument, or the data in it, has the wrong type."""


class InputChangedError(BadValueError, RuntimeError):
    """An input was changed in place after forward, and backward needs the values that it had."""


class ReadOnlyError(Error, PermissionError):
    """The file that would be replaced is protected against writing."""


class UnsupportedError(Error):
    """The call is valid, but no back end that may be used can serve it."""

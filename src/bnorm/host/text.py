"""Text that is safe to print."""


def as_text(value: object) -> str:
    """Spell out control characters, since a name from a file may hold a terminal's codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))

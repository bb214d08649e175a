"""What a failed download leaves in the place of a file."""

import os
import re

_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml)", re.IGNORECASE)


def named(path: str | os.PathLike[str]) -> str | None:
    """Say what the file is and what to do, if it only stands where the real one should be."""
    if not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        head = file.read(256)
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer. Fetch the file itself, with git lfs pull"
    if _PAGE.match(head):
        return (
            "it is an HTML or XML page, as a failed download leaves. Download the file again, by "
            "its direct link"
        )
    return None

"""What `import torch` calls, as an entry point of the group `torch.backends`.

It lies outside the package, so that nothing of bnorm is imported unless BNORM_ENABLE asks for it.
"""

import importlib
import os
import warnings

_ON, _OFF = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def main() -> None:
    given = os.environ.get("BNORM_ENABLE", "")
    if (value := given.strip().lower()) in ("", *_OFF):
        return
    try:
        if value not in _ON:
            raise ValueError(f"BNORM_ENABLE is {given!r}; use one of {', '.join(_ON + _OFF)}")
        # `bnorm.torch` itself is still empty if it is what imports PyTorch.
        importlib.import_module("bnorm.torch.override").enable()
    except Exception as error:
        # An exception would make `import torch` fail, and a filter can turn `warn` into one.
        warnings.showwarning(f"bnorm is not enabled: {error}", RuntimeWarning, "bnorm", 0, line="")

"""Print a pin for each lower bound in `pyproject.toml`, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for extra in project["optional-dependencies"].values() for each in extra]
bounds = (re.match(r"([\w-]+)>=([\d.]+)", each) for each in project["dependencies"] + extras)
print(*sorted({f"{bound[1]}=={bound[2]}" for bound in bounds if bound}), sep="\n")

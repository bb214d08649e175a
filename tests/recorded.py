"""What other frameworks gave on the same batches."""

import json

import numpy as np
from support import DATA

RECORDED = json.loads((DATA / "conventions.json").read_text())
INPUTS = {name: np.float32(values) for name, values in RECORDED["inputs"].items()}


def convention_of(run):
    return "gluon" if "gluon" in run["name"] else run["framework"].removesuffix("runtime")

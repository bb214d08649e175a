"""The decision that a CUDA problem would get, on a machine that need not have a GPU."""

import re

from bnorm.backend import registry
from bnorm.backend.cudnn import api, rules
from bnorm.definition.description import Call
from bnorm.dispatch import choice, eligibility
from bnorm.dispatch.decision import Decision
from bnorm.errors import BadValueError

_CURRENT_CUDNN = (9, 0, 0)


def _version(text: str | None) -> api.Version:
    if text is None:
        return _CURRENT_CUDNN
    if not re.fullmatch(r"[1-9]\d?(\.\d+){0,3}", str(text).strip()):
        raise BadValueError(f"cudnn_version is {text!r}; write it like 7.3.0")
    major, minor, patch, *_ = map(int, [*str(text).split("."), "0", "0"])
    return major, minor, patch


def predict(call: Call, strict: str | None, cudnn_version: str | None) -> Decision:
    """Decide by the rules of a real call, with cuDNN and Triton taken to be installed and sound."""
    problem, version = call.problem, _version(cudnn_version)
    against = {}
    for name in registry.ORDER:
        against[name] = [] if name == strict else eligibility.switches(name, problem.op)
        against[name] += registry.get(name).support.unsupported_reasons(problem)
    against["cudnn"] += rules.unsupported_reasons(problem, version)
    ranking = choice.ranking(call, strict, measured=False)
    winner, chosen_by = next((pair for pair in ranking if not against[pair[0]]), (None, None))
    return choice.decision(call, strict, winner, chosen_by, against, prediction=True)

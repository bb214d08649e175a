"""A module in a pickle, of Python's kind or of TorchScript's: its parts and its settings."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from bnorm.checkpoints.formats.pickles import Name, Object, Reference
from bnorm.definition.activations import TABLE

Table = dict[str | int, Any]

# bnorm's own modules have these, under the names on the left.
_OPTIONS = {name: name for name in ("activation", "axis", "convention", "fix_gamma", "ghost")}
_OPTIONS |= {"frozen": "use_global_stats", "renorm": "renorm", "_limits": "renorm"}
_ACTIVATIONS = {name.replace("_", ""): name for name in TABLE} | {"swish": "silu"}
_NUMBER = r"(\d[\d.e+-]{0,30})"
_DECLARED = re.compile(rf"^  (eps|momentum|negative_slope) : Final\[float\] = {_NUMBER}$", re.M)
_TRACED = re.compile(rf"torch\.batch_norm\([^()\n]{{1,400}}, {_NUMBER}, {_NUMBER}, \w+\)")


def entries(value: object) -> Table:
    if not isinstance(value, Object):
        return value if isinstance(value, dict) else {}
    if value.name == "collections.OrderedDict" and value.arguments:  # as Python 2 wrote it
        return {key: each for key, each in value.arguments[0] if isinstance(key, str)}
    return value.entries


def attributes(value: object) -> Table:
    state = value.state if isinstance(value, Object) else None
    return entries(state[0] if isinstance(state, tuple) and state else state)


def is_scripted(value: object) -> bool:
    return isinstance(value, Object) and value.name.startswith("__torch__.")


def _class_of(module: Object) -> Name:
    maker = module.maker
    if module.name.endswith(("._reconstructor", ".new_adopted", ".new_patched")):
        maker, *_ = module.arguments
    if isinstance(maker, Reference):  # The older container keeps a class's source beside its name.
        _, maker, *_ = maker.key
    return maker if isinstance(maker, Name) else Name("", "")


class Module(NamedTuple):
    kind: Name
    attributes: Table
    tensors: Table
    children: Table


def module_in(value: object) -> Module | None:
    """A compiled or an fx model is a call, whose first argument is the module or its attributes."""
    for _ in range(4):
        if not isinstance(value, Object):
            return None
        own, first = attributes(value), next(iter(value.arguments or ()), None)
        if is_scripted(value):
            children = {name: each for name, each in own.items() if is_scripted(each)}
            return Module(value.maker, own, own, children)
        for table in own, entries(first) if type(first) is dict else {}:
            if table.keys() >= {"_modules", "_buffers"}:
                tensors = entries(table.get("_parameters")) | entries(table["_buffers"])
                return Module(_class_of(value), table, tensors, entries(table["_modules"]))
        value = first
    return None


def _plain(value: object) -> object:
    """A setting is a number, a word, or a pair of them."""
    value = value.arguments if isinstance(value, Object) else value
    parts = value if isinstance(value, tuple | list) else [value]
    is_plain = len(parts) <= 2 and all(isinstance(p, int | float | str | None) for p in parts)
    return value if is_plain else None


class Settings:
    """It reads a module's settings. TorchScript has them only in the text of each class."""

    def __init__(self, source_of: Callable[[str], str]) -> None:
        self._source_of = source_of
        self._classes = functools.cache(self._constants_by_class)

    def _constants_by_class(self, module: str) -> dict[str, Table]:
        found = {}
        for text in f"\n{self._source_of(module)}".split("\nclass ")[1:]:
            constants = _DECLARED.findall(text)
            if len(calls := set(_TRACED.findall(text))) == 1:
                constants += zip(("momentum", "eps"), calls.pop(), strict=True)
            found[text.partition("(")[0]] = {name: float(value) for name, value in constants}
        return found

    def _own(self, module: Module) -> Table:
        if not module.kind.module.startswith("__torch__"):
            return module.attributes
        return module.attributes | self._classes(module.kind.module).get(module.kind.name, {})

    def _activation(self, norm: Module, act: Module) -> dict[str, object]:
        """timm's layers apply their child `act`."""
        own, name = self._own(act), _ACTIVATIONS.get(act.kind.name.lower())
        is_known = re.search(r"(^|\.)(torch\.nn|timm)\.", act.kind.module) and name is not None
        slope = own.get("negative_slope")
        if is_known and "NormAct" in norm.kind.name and own.get("approximate", "none") == "none":
            # A traced GELU does not say which form it has.
            is_unsure = name == "gelu" and act.kind.module.startswith("__torch__")
            if name != "leaky_relu" and not is_unsure:
                return {"activation": name}
            if isinstance(slope, int | float):
                return {"activation": (name, slope)}
        return {"remark": f"its module also has the activation {act.kind.name}, which it lacks"}

    def of(self, module: Module) -> dict[str, object]:
        """A setting that is itself an object, such as a NumPy number, is left to be assumed."""
        own = self._own(module)
        given = {"eps": own.get("eps"), "momentum": own.get("momentum", "absent")}
        found: dict[str, object] = {k: v for k, v in given.items() if type(v) in (int, float)}
        found |= {"momentum": None} if given["momentum"] is None else {}
        if module.kind.module.startswith("bnorm."):
            options = entries(own.get("_bnorm_options")) or own  # as up to 0.2.0
            found |= {new: _plain(options[old]) for old, new in _OPTIONS.items() if old in options}
            found.setdefault("axis", 1)
        act = module_in(module.children.get("act"))
        if act is not None and act.kind.name != "Identity":
            found |= self._activation(module, act)
        return found

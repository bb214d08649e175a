"""Whether a layer's result goes to its BatchNorm on every path, and not only on the one that ran.

This reads the bytecode of the model's own methods. A pair passes if every call of the layer is
followed, with no branch and no other operation, by a call of the BatchNorm, and nothing else reads
either. The layer's result may also be returned; whatever returns it is then checked in its place.
"""

import collections
import inspect
import sys
from typing import Any, NamedTuple

from torch import nn

from bnorm.torch import internals
from bnorm.torch.tools.bytecode import Chain, Code, attributes_read, code_of

_ON_ANOTHER_PATH = "on another path through the forward"
_SEQUENTIAL = code_of(nn.Sequential.forward.__code__)
_METADATA = {"dtype", "device", "shape", "ndim", "size", "is_cuda"}


class Method(NamedTuple):
    owner: nn.Module
    code: Code


class Site(NamedTuple):
    method: Method
    instruction: int


def _methods(kind: type) -> dict[str, list[Code]]:
    """Return the code of each method by its name, with that of the methods which it overrides."""
    found = collections.defaultdict(list)
    for base in kind.__mro__:
        for name, member in vars(base).items() if not base.__module__.startswith("torch.") else ():
            member = member.fget if isinstance(member, property) else member
            if name != "__init__" and inspect.isfunction(member):
                found[name].append(code_of(inspect.unwrap(member).__code__))
    return found


def _member(value: Any, step: str | int) -> object:
    if isinstance(step, str):
        return internals.children(value).get(step)
    is_listed = isinstance(value, nn.Sequential | nn.ModuleList) and -len(value) <= step < len(
        value
    )
    return value[step] if is_listed else None


def _uses(chain: Chain, owner: nn.Module) -> set[str]:
    """Say what is done with a module that is not called: the attributes that are read, or more."""
    if chain.is_sliced:
        return {"slice", "value"}
    name, position = chain.given_to or ("", 0)
    if name == "isinstance":
        return {"__class__"}
    homes = (sys.modules.get(base.__module__) for base in type(owner).__mro__)
    function = next((getattr(home, name) for home in homes if hasattr(home, name)), None)
    read = attributes_read(function.__code__, position) if inspect.isfunction(function) else None
    return {"value"} if read is None else read


def _reachable(methods: dict[str, list[Code]]) -> list[str]:
    """Return the names of the methods that a call of the module can come to."""
    names = ["forward", "__call__"]
    for name in names:
        mentioned = {each for code in methods.get(name, ()) for each in code.all_names()}
        names += mentioned.intersection(methods).difference(names)
    return names


class Paths:
    def __init__(self, model: nn.Module, seen: dict[nn.Module, set[Site]]) -> None:
        """`seen` has the calls of each module that ran. The code is searched for the others."""
        self._calls = collections.defaultdict[nn.Module | Method, set[Site]](set)
        self._calls.update({module: set(sites) for module, sites in seen.items()})
        self._reads = collections.defaultdict[nn.Module, set[str]](set)
        self._none_tests = collections.defaultdict[tuple[nn.Module, Method], set[int]](set)
        for module in model.modules():
            methods = _methods(type(module))
            in_forward = _reachable(methods)
            for name, codes in methods.items():
                for code in codes:
                    self._search(Method(module, code), methods, name in in_forward)

    def _search(self, method: Method, methods: dict[str, list[Code]], in_forward: bool) -> None:
        owner, code = method
        for closure in code.closures:
            self._search(Method(owner, closure), methods, in_forward)
            callers = {Site(method, each) for each in code.calls_of("checkpoint")}
            self._calls[Method(owner, closure)] |= callers
        for chain in code.chains:
            target, rest = owner, list(chain.steps)
            while rest and isinstance(member := _member(target, rest[0]), nn.Module):
                target, rest = member, rest[1:]
            if target is owner:
                if chain.call is not None and len(rest) == 1:
                    for called in methods.get(str(rest[0]), ()):
                        self._calls[Method(owner, called)].add(Site(method, chain.call))
            elif chain.call is not None and rest in ([], ["forward"]):
                self._calls[target].add(Site(method, chain.call))
            elif chain.none_test is not None and not rest:
                self._none_tests[target, method].add(chain.none_test)
            elif in_forward and not _METADATA.intersection(rest[1:]):
                self._reads[target] |= {str(rest[0])} if rest else _uses(chain, owner)

    def _callers(self, method: Method) -> set[Site]:
        is_forward = method.code is _SEQUENTIAL or method.code.name == "forward"
        return self._calls[method] | (self._calls[method.owner] if is_forward else set())

    def _destination(self, maker: nn.Module, site: Site, norm: nn.Module) -> Site | Method | None:
        """Return the call that gets the result of this one, or the method that returns it."""
        method, (owner, code) = site.method, site.method
        if code is _SEQUENTIAL:
            members = [each for each in owner.children() if type(each) is not nn.Identity]
            if maker not in members or "slice" in self._reads[owner]:
                return None
            following = members[members.index(maker) + 1 :]
            return (site if following[0] is norm else None) if following else method
        end = code.destination(site.instruction, self._none_tests[norm, method])
        return None if end is None else method if code.is_return(end) else Site(method, end)

    def _always_feeds(self, layer: nn.Module, norm: nn.Module) -> bool:
        """Whether the BatchNorm gets every result of the layer, and nothing else."""
        waiting, ends = [(layer, site) for site in self._calls[layer]], set[Site | Method]()
        for maker, site in waiting:
            end = self._destination(maker, site, norm)
            if end is None or (isinstance(end, Method) and not self._callers(end)):
                return False
            ends.add(end)
            if isinstance(end, Method):
                waiting += {(end.owner, each) for each in self._callers(end)}.difference(waiting)
        for end in ends:
            method, last = (end, None) if isinstance(end, Method) else end
            makers = {site.instruction for _, site in waiting if site.method == method}
            untaken = self._none_tests[norm, method]
            if method.code is not _SEQUENTIAL and method.code.can_bypass(makers, last, untaken):
                return False
        return {end for end in ends if isinstance(end, Site)} == self._calls[norm]

    def obstacle(self, layer: nn.Module, norm: nn.Module) -> str | None:
        """Return the reason why folding this pair could change another path, if there is one."""
        name = type(layer).__name__
        if self._reads[norm]:
            return f"it is read {_ON_ANOTHER_PATH}"
        if self._reads[layer] & {"weight", "bias", "forward", "value"}:
            return f"the {name} before it is used {_ON_ANOTHER_PATH}"
        if not self._always_feeds(layer, norm):
            return f"it and the {name} before it may be parted {_ON_ANOTHER_PATH}"
        return None

"""Whether a layer and its BatchNorm follow each other on every path, even one that did not run.

This reads the bytecode of the model's own methods. A pair passes if every call of its first module
is followed by a call of its second, with no branch and no operation but a reshape between, and if
nothing else reads either. The result may also be returned; whatever returns it is then checked in
its place.
"""

import collections
import inspect
import sys
from typing import Any, NamedTuple

from torch import nn

from bnorm.torch import internals
from bnorm.torch.tools.folding.bytecode import METADATA, Chain, Code, attributes_read, code_of

_ON_ANOTHER_PATH = "on another path through the forward"
_SEQUENTIAL = code_of(nn.Sequential.forward.__code__)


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


def _only_reshapes(module: object) -> bool:
    drops_nothing = type(module) is nn.Dropout and module.p == 0
    is_known = drops_nothing or type(module) in (nn.Identity, nn.Flatten, nn.Unflatten)
    return is_known and not internals.has_forward_hooks(module)  # type: ignore[arg-type]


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
        self._seen = set[Site]().union(*seen.values())
        self._passing = collections.defaultdict[Method, set[int]](set)
        others = set[Site]().union(*(s for m, s in self._calls.items() if not _only_reshapes(m)))
        for method, instruction in self._seen - others:
            self._passing[method].add(instruction)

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
            elif in_forward and not METADATA.intersection(rest[1:]):
                self._reads[target] |= {str(rest[0])} if rest else _uses(chain, owner)

    def _callers(self, method: Method) -> set[Site]:
        is_forward = method.code is _SEQUENTIAL or method.code.name == "forward"
        return self._calls[method] | (self._calls[method.owner] if is_forward else set())

    def _untaken(self, pair: tuple[nn.Module, nn.Module], method: Method) -> set[int]:
        return set[int]().union(*(self._none_tests[module, method] for module in pair))

    def _destination(
        self, maker: nn.Module, site: Site, pair: tuple[nn.Module, nn.Module]
    ) -> Site | Method | None:
        """Return the call that gets the result of this one, or the method that returns it."""
        method, (owner, code), (_, second) = site.method, site.method, pair
        if code is _SEQUENTIAL:
            members = [
                each for each in internals.children(owner).values() if not _only_reshapes(each)
            ]
            if maker not in members or "slice" in self._reads[owner]:
                return None
            following = members[members.index(maker) + 1 :]
            return (site if following[0] is second else None) if following else method
        passing = self._passing[method] if site in self._seen else None
        end = code.destination(site.instruction, self._untaken(pair, method), passing)
        return None if end is None else method if code.is_return(end) else Site(method, end)

    def _always_feeds(self, first: nn.Module, second: nn.Module) -> bool:
        """Whether the second module gets every result of the first, and nothing else."""
        waiting, ends = [(first, site) for site in self._calls[first]], set[Site | Method]()
        for maker, site in waiting:
            end = self._destination(maker, site, (first, second))
            if end is None or (isinstance(end, Method) and not self._callers(end)):
                return False
            ends.add(end)
            if isinstance(end, Method):
                waiting += {(end.owner, each) for each in self._callers(end)}.difference(waiting)
        for end in ends:
            method, last = (end, None) if isinstance(end, Method) else end
            makers = {site.instruction for _, site in waiting if site.method == method}
            untaken = self._untaken((first, second), method)
            if method.code is not _SEQUENTIAL and method.code.can_bypass(makers, last, untaken):
                return False
        return {end for end in ends if isinstance(end, Site)} == self._calls[second]

    def branches_after_its_weight(self, layer: nn.Module) -> bool:
        """Whether a layer's own code could do more with its result on another path."""
        methods = _methods(type(layer))
        reachable = _reachable(methods)
        names = {"weight", "_conv_forward", *reachable}
        return any(
            code.branches_after(names) for name in reachable for code in methods.get(name, ())
        )

    def obstacle(self, first: nn.Module, second: nn.Module, layer: nn.Module) -> str | None:
        """Return the reason why folding a pair into `layer` could change another path, if any."""
        norm, side = (second, "before") if layer is first else (first, "after")
        which = f"the {type(layer).__name__} {side} it"
        if self._reads[norm]:
            return f"it is read {_ON_ANOTHER_PATH}"
        if self._reads[layer] & {"weight", "bias", "forward", "value"}:
            return f"{which} is used {_ON_ANOTHER_PATH}"
        if not self._always_feeds(first, second):
            return f"it and {which} may be parted {_ON_ANOTHER_PATH}"
        return None

"""Decide, from one watched call, which layers each BatchNorm could be folded into."""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from bnorm.definition import activations
from bnorm.torch import internals
from bnorm.torch.guards.pairs import CONVOLUTIONS, Pair, is_stock, pads_with_zeros
from bnorm.torch.layers import frozen_layers, swap
from bnorm.torch.layers.base import options_of
from bnorm.torch.layers.modules import STOCK, BatchNorm
from bnorm.torch.tools import porting
from bnorm.torch.tools.folding.watching import Source, Watch, feature_axis

_NO_NEIGHBOUR = "its input does not come straight from a convolution or a Linear"


class Candidate(NamedTuple):
    """One side of a BatchNorm. It has both if a state may have folded it, and the guards cannot."""

    pair: Pair | None = None
    obstacle: str | None = None


class Pairing:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        sources = ((module, given.source) for module, given in watch.given.items())
        self._takers = {
            source.output.maker: (module, source)
            for module, source in sources
            if source is not None and module in source.output.users
        }

    def _against_layer(self, layer: nn.Module, which: str) -> str | None:
        if "_bnorm_guard" in vars(layer):
            return f"{which} is folded already"
        bias = getattr(layer, "bias", None)
        are_plain = {type(layer.weight), type(bias)} <= {nn.Parameter, type(None)}
        if parametrize.is_parametrized(layer) or not are_plain:
            return f"the weight of {which} is parametrized"
        if self._watch.calls[layer] > 1:
            return f"{which} is called twice"
        if internals.has_forward_hooks(layer):
            return f"{which} has hooks"
        if self._watch.is_shared(layer):
            return f"a parameter of {which} is tied, or is used elsewhere"
        return None

    def _against_reshape(self, norm: nn.Module, source: Source) -> str | None:
        if source.channels.is_reshaped and not self._watch.outputs[norm].keeps_strides:
            return "it changes the order of memory, on which a reshape beside it may rely"
        return None

    def _formula(self, norm: nn.Module) -> tuple[float, tuple[str, ...]] | None:
        """Return eps and the children that follow, if its forward is no more than that."""
        if "forward" in vars(norm) or norm not in self._watch.outputs:
            return None
        if isinstance(norm, BatchNorm):
            return (norm.eps, ()) if type(norm) in STOCK else None
        if not isinstance(norm, internals.BatchNormBase):
            case = frozen_layers.Case(self._watch.given[norm].rank, torch.float32, False)
            found = frozen_layers.find(norm, type(norm), case)
            return found and (found.eps, found.children)
        names: dict[object, str] = {child: name for name, child in norm.named_children()}
        first, *children = self._watch.steps[norm] or [None]
        is_formula = first is F.batch_norm and all(child in names for child in children)
        return (norm.eps, tuple(names[child] for child in children)) if is_formula else None

    def _with_layer_before(self, pair: Pair) -> Candidate:
        norm, source = pair.norm, self._watch.given[pair.norm].source
        if source is None or swap.is_layer(source.output.maker):
            return Candidate(obstacle=_NO_NEIGHBOUR)
        output, channels = source
        layer, which = output.maker, f"the {type(output.maker).__name__} before it"
        reason = self._against_layer(layer, which) or self._against_reshape(norm, source)
        if not (reason or output.goes_only_to(norm)):
            reason = f"the output of {which} has a second user"
        if not reason and (
            (channels.axis - options_of(norm).axis) % pair.rank or channels.repeats > 1
        ):
            reason = f"the features of {which} are not its channel axis"
        if reason:
            return Candidate(obstacle=reason)
        pair = dataclasses.replace(pair, layer=layer, function=output.function)
        return Candidate(pair, None if output.function else f"{which} does arithmetic of its own")

    def _with_layer_after(self, pair: Pair) -> Candidate:
        layer, source = self._takers.get(pair.norm, (None, None))
        if (
            pair.what_is_left()
            or source is None
            or not isinstance(layer, (*CONVOLUTIONS, nn.Linear))
        ):
            return Candidate()
        which, rank = f"the {type(layer).__name__} after it", self._watch.given[layer].rank
        reason = self._against_layer(layer, which) or self._against_reshape(pair.norm, source)
        if not (reason or is_stock(layer)):
            reason = f"{which} is a subclass that adds behaviour"
        if not reason and pads_with_zeros(layer):
            reason = f"{which} pads with zeros"
        if not (reason or source.output.goes_only_to(layer)):
            reason = "its own output has a second user"
        if not reason and (source.channels.axis - (feature_axis(layer) or 0)) % rank:
            reason = f"the input features of {which} are not its channel axis"
        return Candidate(None if reason else dataclasses.replace(pair, layer=layer), reason)

    def _against_norm(self, norm: nn.Module) -> str | None:
        watch = self._watch
        if watch.calls[norm] != 1:
            return "it is called twice" if watch.calls[norm] else "it was not called"
        if norm.running_mean is None or norm.running_var is None:
            return "it has no stored statistics"
        if watch.given[norm].arguments > 1:
            return "it is given a residual or a mask"
        has_hooks = internals.has_forward_hooks(norm) or parametrize.is_parametrized(norm)
        if has_hooks or watch.is_shared(norm):
            return "it has hooks, or its parameters are used elsewhere"
        return None

    def candidates(self, name: str, norm: nn.Module) -> list[Candidate]:
        """The layer before comes first, as it takes a mean of any size."""
        if (reason := self._against_norm(norm)) or (formula := self._formula(norm)) is None:
            return [Candidate(obstacle=reason or "it is a subclass that adds behaviour")]
        own = activations.parse(options_of(norm).activation)
        activation = own and porting.as_module(own).eval()
        pair = Pair(name, norm, None, None, *formula, activation, self._watch.given[norm].rank)
        return [self._with_layer_before(pair), self._with_layer_after(pair)]

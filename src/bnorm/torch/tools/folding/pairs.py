"""Decide, from one watched call, which layer each BatchNorm can be folded into."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize

from bnorm.torch import internals
from bnorm.torch.layers import frozen_layers
from bnorm.torch.layers.modules import STOCK, BatchNorm
from bnorm.torch.tools.folding import linearity
from bnorm.torch.tools.folding.linearity import Linearity
from bnorm.torch.tools.folding.paths import Paths
from bnorm.torch.tools.folding.watching import Source, Watch, channel_axis

_NO_NEIGHBOUR = "its input does not come straight from a convolution or a Linear"


class Pair(NamedTuple):
    layer: Any
    eps: float
    children: list[nn.Module]  # The BatchNorm applies these to its result.
    shape: tuple[int, ...]  # This is the shape of the BatchNorm's input in the watched call.
    linearity: Linearity | None  # It is None if the layer comes after the BatchNorm.


def _pads_with_zeros(layer: Any) -> bool:
    """The zeros would not get the BatchNorm's shift, which a folded bias gives every position."""
    if not isinstance(layer, linearity.CONVOLUTIONS) or layer.padding_mode != "zeros":
        return False
    if isinstance(layer.padding, str):
        return layer.padding == "same" and max(layer.kernel_size) > 1
    return any(layer.padding)


class Pairing:
    def __init__(self, watch: Watch) -> None:
        self._watch, self._paths = watch, Paths(watch.model, watch.sites)
        sources = ((module, given.source) for module, given in watch.given.items())
        self._takers = {
            source.output.maker: (module, source)
            for module, source in sources
            if source is not None and module in source.output.users
        }

    def _against_layer(self, layer: Any, which: str) -> str | None:
        if parametrize.is_parametrized(layer) or type(layer.weight) is not nn.Parameter:
            return f"the weight of {which} is parametrized"
        if self._watch.calls[layer] > 1:
            return f"{which} is called twice"
        if internals.has_forward_hooks(layer):
            return f"{which} has hooks"
        if self._watch.is_shared(layer):
            return f"a parameter of {which} is tied, or is used elsewhere"
        return None

    def _against_reshape(self, norm: nn.Module, source: Source) -> str | None:
        output = self._watch.outputs.get(norm)
        if source.channels.is_reshaped and not (output and output.keeps_strides):
            return "it changes the order of memory, on which a reshape beside it may rely"
        return None

    def _formula(self, norm: Any) -> tuple[float, list[nn.Module]] | None:
        """Return eps and the children that follow, if its forward is no more than that."""
        if "forward" in vars(norm):
            return None
        if isinstance(norm, BatchNorm):
            return (norm.eps, []) if type(norm) in STOCK else None
        if frozen_layers.looks_frozen(norm):
            case = frozen_layers.Case(len(self._watch.given[norm].shape), torch.float32, False)
            found = frozen_layers.find(norm, type(norm), case)
            return found and (found.eps, [getattr(norm, name) for name in found.children])
        first, *children = self._watch.steps[norm] or [None]
        is_formula = first is F.batch_norm and all(isinstance(c, nn.Module) for c in children)
        return (norm.eps, children) if is_formula else None

    def _with_layer_before(self, norm: nn.Module, pair: Pair) -> Pair | str:
        source = self._watch.given[norm].source
        if (
            source is None
            or linearity.feature_axis(source.output.maker, len(source.output.shape)) < 0
        ):
            return _NO_NEIGHBOUR
        output, channels = source
        layer, which = output.maker, f"the {type(output.maker).__name__} before it"
        if reason := self._against_layer(layer, which) or self._against_reshape(norm, source):
            return reason
        if not output.goes_only_to(norm):
            return f"the output of {which} has a second user"
        if channels.axis != channel_axis(norm, len(pair.shape)) or channels.repeats > 1:
            return f"the features of {which} are not its channel axis"
        given, is_stock = self._watch.given[layer], linearity.is_stock(layer)
        found = (
            linearity.find(layer, given.shape, output.axis)
            if is_stock or given.arguments == 1
            else None
        )
        if found is None:
            return f"{which} adds behaviour, and a trial did not show it to be linear in its weight"
        if not is_stock and self._paths.branches_after_its_weight(layer):
            return f"{which} has a branch that could change its result"
        return self._paths.obstacle(layer, norm, layer) or pair._replace(
            layer=layer, linearity=found
        )

    def _with_layer_after(self, norm: Any, pair: Pair) -> Pair | str | None:
        layer, source = self._takers.get(norm, (None, None))
        has_more = getattr(norm, "activation", None) if isinstance(norm, BatchNorm) else None
        has_more = has_more or any(type(child) is not nn.Identity for child in pair.children)
        if (
            has_more
            or source is None
            or not isinstance(layer, (*linearity.CONVOLUTIONS, nn.Linear))
        ):
            return None
        which, rank = f"the {type(layer).__name__} after it", len(self._watch.given[layer].shape)
        if not linearity.is_stock(layer):
            return f"{which} is a subclass that adds behaviour"
        if _pads_with_zeros(layer):
            return f"{which} pads with zeros"
        if reason := self._against_layer(layer, which) or self._against_reshape(norm, source):
            return reason
        if not source.output.goes_only_to(layer):
            return "its own output has a second user"
        if source.channels.axis != linearity.feature_axis(layer, rank):
            return f"the input features of {which} are not its channel axis"
        return self._paths.obstacle(norm, layer, layer) or pair._replace(layer=layer)

    def pair(self, norm: Any) -> Pair | str:
        """Return the layer that `norm` folds into, or the reason why it cannot fold."""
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
        if (formula := self._formula(norm)) is None:
            return "it is a subclass that adds behaviour"
        pair = Pair(None, *formula, watch.given[norm].shape, None)
        if not isinstance(before := self._with_layer_before(norm, pair), str):
            return before
        after = self._with_layer_after(norm, pair)
        return f"{before}, and {after}" if isinstance(after, str) else after or before

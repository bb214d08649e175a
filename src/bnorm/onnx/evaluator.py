"""Run a whole model: bnorm for BatchNormalization, and ONNX's reference for the rest."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from bnorm.onnx import limits, loading, operator


class BatchNormalization(OpRun):
    op_domain = ""

    def run(self, *inputs: Any, linked_attributes: Any = None, **_: Any) -> tuple[np.ndarray, ...]:
        # `_run` would be given the newest opset's defaults, which is ONNX's own mistake.
        x, *values = inputs
        node, opset = self.onnx_node, self.run_params["opsets"][""]
        meaning = operator.Meaning.of(node, opset, linked_attributes or {})
        layer = operator.build_layer(operator.name_of(node), meaning, values, x.shape)
        # The operator's outputs are the standard's, whatever they hold.
        layer.skip_nonfinite = False
        y, mean, var = layer(x, return_stats=True)
        # The last output, before opset 14, is left open by ONNX. ONNX Runtime gives invstd.
        with np.errstate(all="ignore"):
            rest = (layer.running_mean, layer.running_var, mean, (var + meaning.eps) ** -0.5)
        like = values[2:] * 2
        return y, *(a.reshape(b.shape).astype(b.dtype) for a, b in zip(rest, like, strict=True))

    def _run(self, *inputs: Any, **attributes: Any) -> Any:
        return self.run(*inputs)


class _Reference(ReferenceEvaluator):
    """ONNX makes another of these for each function and subgraph."""

    def __init__(self, proto: Any, **options: Any) -> None:
        options["new_ops"] = [BatchNormalization]
        super().__init__(proto, **options)


class Evaluator:
    """Run a model, with bnorm for BatchNormalization and ONNX's reference for the rest.

    Args:
        model: A path or a ModelProto.
        fix_gamma: The names of nodes whose scale is to act as 1.

    Raises:
        bnorm.Error: If the model is damaged or past a limit, or `fix_gamma` names no node.
    """

    def __init__(self, model: loading.Source, *, fix_gamma: Iterable[str] = ()) -> None:
        loaded = loading.load(model)
        with limits.damage_is_an_error():
            limits.check_expansion(loaded)
            operator.mark_fixed_gamma(loaded, fix_gamma)
            self._evaluator = _Reference(loaded)

    def run(self, outputs: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """Run the model.

        Args:
            outputs: The names of the wanted outputs, or None for all of them.
            feeds: An array for each input, by its name.

        Returns:
            The outputs, in order.
        """
        return list(self._evaluator.run(None if outputs is None else list(outputs), dict(feeds)))

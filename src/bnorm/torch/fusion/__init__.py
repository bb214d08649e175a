"""Fusion: a BatchNorm and the activation after it share one backward, and save only x.

The user's forward always runs, every tensor has its real values, and nothing global is patched.

1. `first_use.watch` gives the BatchNorm's output z the class `tensors.Watched`, which sees the
   first operation on z and is then a plain tensor again.
2. If `aliases` knows that operation as an activation, PyTorch still computes it, but it enters
   the graph as one of the `nodes`. That node returns the gradients of x, weight and bias itself.
3. `records` notes what happened, for `report`.

Under `recompute=True`, `recompute` also replaces saved copies of y by the ways to rebuild them,
which are in `saved` and `origins`. That also works where PyTorch's own operator has run.
"""

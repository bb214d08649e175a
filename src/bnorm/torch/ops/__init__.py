"""The ways to compute one BatchNorm. Each takes a `request.Request`, and `routes` picks one.

| Module | It computes with |
|---|---|
| `eager` | bnorm's kernels, as a node of the autograd graph |
| `library` | the same kernels, as an operator that a compiler can hold |
| `composite` | the formulas in PyTorch's operations, which every transform can follow |
| `stock` | PyTorch's own operator |
| `sync` | the kernels' stages, with a collective between them |

`indirect` adds the running update to the three in the middle.
"""

"""The five routes by which one BatchNorm is computed. Each takes a `request.Request`.

| Module | It computes with |
|---|---|
| `kernels` | bnorm's kernels, as a node of the autograd graph |
| `custom_op` | the same kernels, as operators that a compiler or a dispatch mode can hold |
| `decomposition` | the formulas in PyTorch's operations, which every transform can follow |
| `aten` | PyTorch's own operator |
| `sync` | the four stages, with a collective between them |

`updating` adds the running update to the three in the middle, and `saving` has all routes save the
same tensors.
"""

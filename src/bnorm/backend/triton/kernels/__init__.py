"""The four stages as Triton kernels: moments, apply, gradient sums, input gradient.

The tensor is seen as a matrix of `outer` rows. A program takes one group of channels (a single
channel's planes, or `COLUMNS` adjacent channels) and one split of that group's tiles. Sums are
float64, about a value of the channel itself, and the splits' sums are added in a fixed order: no
atomics, so results are deterministic. Everything else is float32, as in the native kernels.

`forward` and `backward` hold the kernels, `activations` their formulas, and `tiles` and `sums` the
parts that both use.
"""

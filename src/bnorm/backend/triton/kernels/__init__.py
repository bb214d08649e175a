"""The four stages as Triton kernels: moments, apply, gradient sums, input gradient.

A program takes one group of channels (a single channel's planes, or `COLUMNS` adjacent channels)
and one split of that group's tiles. Its main loop is float32, over a bounded number of tiles. It
leaves two float64 sums for each channel, which the next kernel adds in a fixed order, so results
are deterministic. No state is kept between calls, so the kernels may run on any stream or graph.

`forward` and `backward` hold the kernels, `running` the update, `activations` the formulas, and
`tiles`, `sums` and `channels` the parts that they share. Names in capitals are constants.
"""

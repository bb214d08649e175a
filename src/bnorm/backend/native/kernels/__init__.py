"""The source of the native kernels. Only a compilation imports it, and with it Numba.

`forward` and `backward` hold the formulas. A call runs three kernels, which are compiled apart so
that calls of different kinds share them. The core (`driver` and `phases`) takes a team of threads
through the tiles, and does all that is per channel. For each tile it calls one of the two others
(`loops`), which run a formula in the loops of `sums` or of `sweeps`. The other modules supply the
machine words.
"""

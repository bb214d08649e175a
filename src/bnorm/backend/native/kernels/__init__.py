"""The source of the native kernels. Only a compilation imports it, and with it Numba.

`forward` and `backward` hold the formulas. `sums` and `sweeps` run a formula over one tile,
`phases` puts those together, and `driver` takes a team of threads through the tiles. The other
modules supply the machine words.
"""

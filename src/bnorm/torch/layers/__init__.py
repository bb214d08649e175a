"""The two kinds of layer, and how other tools see them.

A `modules.BatchNorm` runs bnorm's forward. `patched.Patched` is mixed into someone else's class,
whose own forward runs, or is replaced by the formula if `frozen_layers` finds that it is no more.
Both are built on `base`, and `swap` gives a module the class of either kind.
"""

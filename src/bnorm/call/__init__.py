"""One call, from its arguments to a kernel: `run` finds its plan, which `check` and `copies` make.

`update` moves the running statistics, `step` repeats a call behind one guard, and `stages` offers
the four parts of a call one at a time.
"""

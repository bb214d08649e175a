"""One call, from its arguments to a kernel: `run` finds its plan, which `check` and `copies` make.

`stages` offers the four parts of a call one at a time.
"""

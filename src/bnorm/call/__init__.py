"""One call, from its arguments to a kernel.

`prepared` finds and runs a call, which `check` validates and `copies` brings into the kernel's
form. `context` is what a forward leaves for its backward, `update` moves the running statistics,
and `stages` offers the four parts of a call one at a time.
"""

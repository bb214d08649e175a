"""Which back end serves a problem.

`health` knows what is available, `eligibility` what objects, and `tuning` what was measured.
`choice` decides from those, and `cache` remembers.
"""

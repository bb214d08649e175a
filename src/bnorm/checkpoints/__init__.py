"""Read the BatchNorms in other frameworks' files.

`files` recognizes a file by its content, and `formats/` finds the arrays in it. `reading` makes
layers of those, and `health` says what is wrong with a layer.
"""

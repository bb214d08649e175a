"""The BatchNorms of other frameworks' files: `files` knows a file by its content, `reading` makes
layers of what `formats/` finds in it, and `health` says what is wrong with one.
"""

"""The one reader that turns a file into named columns. Vectors, ids and keys to erase are ways to choose among them.

A `sheet` is a file's columns. `delimited`, `json` and `arrow` each make sheets, and `parts` joins those of a directory.
`keys` turns a column's cells into keys.
"""

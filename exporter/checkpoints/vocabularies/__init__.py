"""Vocabularies: the ids that name a matrix's rows.

`stated` applies --keys, and `hints` notices ids that nobody named. `sources` finds what --keys names, `opening` gives
its `readings`, and the one that fits the matrix is taken.
"""

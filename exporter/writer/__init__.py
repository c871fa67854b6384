"""From rows to a published version. An export's rows pass these modules in order:

dbwriter    takes them, and `calls` works out what a user's calls mean
staging     sets them aside in scratch space (`sort/` says how)
plan        decides how each entry is stored (`forms`), and gives it a feed of sorted records (`feeds/`)
changes     is the way in for a stream's plans too. It has erased keys left out, and gives the rest to a sink:
batched     puts a few records in a batch of the log, or else
compare     keeps only what differs from the base, for a delta
build       cuts the work into `shares`, and writes each to a segment in the layout of `kvexport.tables`
publish     checks the version, and enters it in the catalog
"""

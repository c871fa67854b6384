"""Online updates. Rows pass these modules in order:

stream      takes a trainer's calls, as `updates` that `names` checks, and gathers them
commits     makes a version of what has gathered, for as long as the model is of the stream's run
numbering   turns the trainer's row numbers into ids
planner     finds each row's place in the version that it is laid over, and has the writer store them
upkeep      runs beside the stream: it has `compaction` turn batches into layers, and frees what is not kept
catch_up    lays a run's later steps over its next full export, and `later` finds them
"""

"""All that is known of erased keys. `commands/erase.py` records them, and then has every version rewritten.

hashes      tell an erased key from others, without holding it
record      has those of each table, and the catalog names it
reach       says which entries of a version they belong to, under whatever names those have there
filters     take them out of an entry's records, and `id_tensors` out of the tensors that ids came from
incoming    chooses the filters of a version that is about to be written
traces      chooses those of stored versions, layer by layer
"""

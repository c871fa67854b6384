"""What TorchRec's tensors mean, in whichever container they were saved. `tables.find_tables` is the way in."""

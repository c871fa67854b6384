"""From the tensors that were saved to the tables that the model looks up.

A judge is a function of `Siblings`. It rebuilds a table where the files determine its values, and otherwise refuses
it with the step that fixes it. `../judges.py` runs those for state_dicts; Keras and TensorFlow run their own.
"""

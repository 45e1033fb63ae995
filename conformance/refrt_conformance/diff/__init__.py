"""Finds who is wrong when backends disagree, where, and why.

`examine` reaches a diagnosis: `nodes` judges each node alone, and `stretches` short runs of them. `narrow` shrinks a
fault: `pieces` and `tflite_pieces` cut nodes out of a model, and `sizes` cuts its tensors. `summary` and `repro` write
the result down.
"""

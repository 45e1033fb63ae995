"""What operators are lowered to: sizes, views, tensors, formulas and anchors. All of it is plain data."""

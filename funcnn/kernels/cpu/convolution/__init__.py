"""Convolutions on XLA:CPU. `choice` picks among the forms in `dense` and `depthwise`."""

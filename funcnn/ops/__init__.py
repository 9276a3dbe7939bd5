"""The maths, once, in plain `lax`. `dispatch` lets `funcnn.kernels` register faster forms of it."""

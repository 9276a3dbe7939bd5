"""Forms for TPUs. There are none: XLA compiles the plain functions."""

"""An adapter from any loader to the steps."""

from funcnn.data.adapter import Batches, batches

__all__ = ["Batches", "batches"]

"""Answers `import funcnn.nn`, which follows PyTorch's habit, with what to write."""

from funcnn.core.spellings import NO_NN

raise ModuleNotFoundError(f"No module named {__name__!r}. {NO_NN}", name=__name__)

"""Which tokens a checkpoint's generation options allow next."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from funcnn.models.generation_config import Defaults


@dataclasses.dataclass(frozen=True)
class Restrictions:
    """The rules of one call of `generate`.

    Attributes:
        options: The checkpoint's.
        ends: The tokens that end a row.
        width: The columns before the first new token.
        count: The most new tokens.
    """

    options: Defaults
    ends: Sequence[int]
    width: int
    count: int

    @property
    def apply(self) -> bool:
        o = self.options
        lists = o.bad_words_ids or o.suppress_tokens or o.begin_suppress_tokens
        forced = o.forced_bos_token_id is not None or o.forced_eos_token_id is not None
        return bool(self._fewest > 0 or o.no_repeat_ngram_size or lists or forced)

    @property
    def _fewest(self) -> int:
        o = self.options
        return (o.min_length or 0) - self.width if o.min_new_tokens is None else o.min_new_tokens

    def allowed(self, row: np.ndarray, step: int, vocabulary: int) -> np.ndarray:
        """`(vocabulary,)`: true at the tokens that may follow `row`, which holds `step` new ones."""
        o, tokens = self.options, np.arange(vocabulary)
        banned = list(self.ends) if step < self._fewest else []
        if (size := o.no_repeat_ngram_size) and len(row) >= size:
            grams = sliding_window_view(row, size)
            banned += grams[(grams[:, :-1] == row[len(row) - size + 1 :]).all(1), -1].tolist()
        for *start, last in o.bad_words_ids or ():
            if row[len(row) - len(start) :].tolist() == start and (start or last not in self.ends):
                banned.append(last)
        allowed = ~np.isin(tokens, banned)

        forces_first = o.forced_bos_token_id is not None and self.width == 1
        if forces_first and step == 0:
            allowed = tokens == o.forced_bos_token_id
        if o.forced_eos_token_id is not None and step == self.count - 1:
            allowed = np.isin(tokens, o.forced_eos_token_id)
        first = o.begin_suppress_tokens if step == int(forces_first) else None
        return allowed & ~np.isin(tokens, [*(o.suppress_tokens or ()), *(first or ())])

import numpy as np
import pytest

import funcnn.functional as F
from tests.data import normal
from tests.oracle import assert_close, assert_function_refused, compare_function, torch

RNN = torch.nn.utils.rnn
PAD = (F.pad_sequence, RNN.pad_sequence)
SEQUENCES = [normal(length, 2, seed=length) for length in (2, 0, 3)]


@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "padding_value": -1.5, "padding_side": "left"}]
)
def test_padding_is_pytorchs(options):
    compare_function(PAD, SEQUENCES, **options)
    expected = RNN.pad_sequence(list(map(torch.tensor, SEQUENCES)), **options)
    assert_close(F.pad_sequence(SEQUENCES, **options), expected, 0)


def test_ids_on_the_host_stay_there_and_stay_integers():
    padded = F.pad_sequence([[], [1, 2], torch.tensor([2**40])], True, -100.0)
    assert isinstance(padded, np.ndarray) and padded.dtype == np.int64
    assert padded.tolist() == [[-100, -100], [1, 2], [2**40, -100]]


def test_bfloat16_tensors_keep_their_dtype():
    padded = F.pad_sequence([torch.ones(length, dtype=torch.bfloat16) for length in (1, 2)], True)
    assert padded.dtype.name == "bfloat16" and padded.tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize("batch_first", [False, True])
def test_unpadding_gives_the_sequences_back(batch_first):
    padded = F.pad_sequence(SEQUENCES, batch_first)
    assert_close(F.unpad_sequence(padded, [2, 0, 3], batch_first), SEQUENCES, 0)
    for lengths in ([2, 0], [2, 0, 4]):
        with pytest.raises(ValueError, match="3 lengths from 0 to 3"):
            F.unpad_sequence(padded, lengths, batch_first)


def test_what_pytorch_refuses_is_refused():
    assert_function_refused(PAD, [], match="first dimension")
    assert_function_refused(PAD, [normal(2, 3), normal(2, 4)], match=r"\(2, 3\), \(2, 4\)")
    assert_function_refused(PAD, SEQUENCES, padding_side="both", match="'right' or 'left'")

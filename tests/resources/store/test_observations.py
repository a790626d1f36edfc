import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from resources.errors import CraftlineError
from resources.store.observations import ObservationCodec


@given(st.integers(0, 40), st.integers(0, 6), st.integers(0, 2**32 - 1))
def test_any_float_pattern_comes_back_bit_for_bit(binary, rest, seed):
    generator = np.random.default_rng(seed)
    values = generator.integers(2**32, size=(5, rest), dtype=np.uint32).view(np.float32)
    observations = np.hstack([generator.integers(2, size=(5, binary)).astype(np.float32), values])
    codec = ObservationCodec(binary + rest, binary)
    assert codec.unpack(codec.pack(observations)).tobytes() == observations.tobytes()


@pytest.mark.parametrize("value", [0.5, 2, -0.0, np.nan])
def test_a_value_that_a_bit_cannot_hold_is_refused(value):
    with pytest.raises(CraftlineError, match="column 1"):
        ObservationCodec(3, 2).pack(np.array([[1, value, 7]], np.float32))


def test_the_wrong_width_is_refused():
    with pytest.raises(CraftlineError, match="3 wide"):
        ObservationCodec(3, 2).pack(np.zeros((1, 4), np.float32))

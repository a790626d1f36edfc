import pytest

from ops.display.text import format_confidence


@pytest.mark.parametrize(("claims", "text"), [(1, "95%"), (3, "98.33%"), (1000, "99.995%"), (3000, "99.99833%")])
def test_a_confidence_that_is_widened_for_many_claims_never_reads_as_certain(claims, text):
    assert format_confidence(1 - 0.05 / claims) == text

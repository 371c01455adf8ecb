import pytest
from hypothesis import given
from hypothesis import strategies as st

from swarmctl.model.errors import InvalidInput, NewerFormat
from swarmctl.model.keys import context
from swarmctl.model.keys.context import context_of, from_token, to_token
from swarmctl.model.keys.sharding import basis_of
from swarmctl.model.slots import kinds
from swarmctl.model.slots.slot import Slot, Version
from tests.support.strategies import seeded

SEEN = context_of({kinds.REGISTER: Slot({"a": 3, "b": 1}, (Version("a", 3, 0.0, "a", 4, b"\x07"),))})
TOKEN = to_token("key", SEEN, basis_of(7))


def test_a_token_gives_back_its_context():
    assert from_token("key", TOKEN) == (SEEN, basis_of(7))
    assert SEEN.slots[kinds.REGISTER].depth == 4


def test_a_token_is_good_for_its_own_key_only():
    with pytest.raises(InvalidInput, match="another key"):
        from_token("other", TOKEN)


@seeded
@given(st.integers(1, len(TOKEN) - 2) | st.text(min_size=1) | st.binary())
def test_a_token_cut_short_or_made_up_is_refused(damage):
    with pytest.raises(InvalidInput, match="not a context"):
        from_token("key", TOKEN[:damage] if isinstance(damage, int) else damage)


def test_a_token_of_a_later_format_is_refused_by_name(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(context, "CONTEXT_FORMAT", 2)
        token = to_token("key", SEEN, basis_of(7))
    with pytest.raises(NewerFormat, match="format 2"):
        from_token("key", token)

from hypothesis import given
from hypothesis import strategies as st

from swarmctl.model.encoding.text import UNSAFE, encoding_of, spelt, unspelt
from tests.support.strategies import seeded


@seeded
@given(st.text('"\\nt\n\t\0é-', max_size=6), st.integers(0, 2))
def test_any_key_is_printed_safely_and_typed_back(key, depth):
    for _ in range(depth):
        key = spelt(key)
    assert not UNSAFE.search(spelt(key))
    assert unspelt(spelt(key)) == key


def test_an_ordinary_key_is_spelt_as_itself():
    for key in ("a b", '"quoted"', "C:\\new", '"C:\\\\x"', "-x", "鍵"):
        assert spelt(key) == unspelt(key) == key


def test_only_a_mark_makes_a_file_utf_16():
    for text, encoding in [("a\0", "utf-8"), ("a\0b\0", "utf-8"), ("é", "utf-8-sig"), ("é", "utf-16"), ("", "utf-16")]:
        assert text.encode(encoding).decode(encoding_of(text.encode(encoding))) == text

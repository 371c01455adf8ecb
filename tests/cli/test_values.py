from pathlib import Path

import pytest

from swarmctl.cli.values import read_value
from swarmctl.model.errors import InvalidInput


@pytest.mark.parametrize(
    ("typed", "value"),
    [("1", 1), ("1.0", 1.0), ("true", True), ("null", None), ('"1"', "1"), ("007", "007"), ("", ""), ("a b", "a b")],
)
def test_json_is_json_and_the_rest_is_text(typed, value):
    assert repr(read_value(typed, None, as_string=False, as_bytes=False)) == repr(value)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("{model: qwen}", "Quote it"),
        ("[" * 100_000, "nested"),
        ("9" * 5000, "64 bits"),
        ("\udcff", "--bytes"),
        ('{"a": 1, "a": 2}', "twice"),
    ],
    ids=["mangled", "deep", "huge", "binary", "repeated"],
)
def test_what_was_surely_not_meant_is_refused(typed, advice):
    with pytest.raises(InvalidInput, match=advice):
        read_value(typed, None, as_string=False, as_bytes=False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    (path := tmp_path / "value.json").write_bytes('{\r\n "é": 1\r\n}\r\n'.encode(encoding))
    assert read_value(None, path, as_string=False, as_bytes=False) == {"é": 1}


def test_an_endless_file_is_refused():
    with pytest.raises(InvalidInput, match="too large"):
        read_value(None, Path("/dev/zero"), as_string=False, as_bytes=True)


@pytest.mark.parametrize("content", ["", "// exported today\n{}"])
def test_a_json_file_that_is_not_json_does_not_become_a_string(tmp_path, content):
    (path := tmp_path / "value.json").write_text(content)
    with pytest.raises(InvalidInput, match="not JSON"):
        read_value(None, path, as_string=False, as_bytes=False)

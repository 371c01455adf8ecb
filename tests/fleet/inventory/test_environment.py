from pathlib import Path

import pytest

from swarmctl.fleet.inventory.environment import read_env_file
from swarmctl.model.errors import InvalidInput


def test_an_env_file_as_people_write_it(tmp_path):
    lines = ["# keys", "", "KEY=sk-$HOME#1", 'export MODEL = "qwen 2"  # why', "EMPTY=", "PEM='one", "two'"]
    (tmp_path / ".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert read_env_file(tmp_path / ".env") == {"KEY": "sk-$HOME#1", "MODEL": "qwen 2", "EMPTY": "", "PEM": "one\ntwo"}


def test_backslashes_are_read_as_the_manual_says(tmp_path):
    (tmp_path / ".env").write_text("\n".join([r'A="pa\$word"', r'B="C:\tools\new"', r"C='\\d'", r"D=C:\tools\new"]))
    expected = {"A": r"pa\$word", "B": "C:\tools\new", "C": r"\d", "D": r"C:\tools\new"}
    assert read_env_file(tmp_path / ".env") == expected
    assert "python-dotenv's format" in (Path(__file__).parents[3] / "docs/inventory.md").read_text()


@pytest.mark.parametrize("line", ["hunter2", "KEY: hunter2", 'KEY="hunter2', "sk-hunter2==", "SWARMCTL_TOKEN=hunter2"])
def test_a_bad_line_is_named_and_not_repeated(tmp_path, line):
    (tmp_path / ".env").write_text(f"A=1\n\n\n{line}\n")
    with pytest.raises(InvalidInput, match=r"\.env, line 4: ") as refusal:
        read_env_file(tmp_path / ".env")
    assert "hunter2" not in str(refusal.value).partition(".env")[2]

import pytest

from swarmctl.fleet.supervisor.process_spec import MaskedLines, ProcessSpec

SECRET, LONGEST_LINE = "sk-123456789é", 256 * 1024


def logged(output, cuts):
    lines = MaskedLines(ProcessSpec("fingerprint", "source", 2, ["run"], {}, {SECRET: "[KEY]", "aaaaaaaa": "[A]"}))
    chunks = [output[start:end] for start, end in zip([0, *cuts], [*cuts, len(output)], strict=True)]
    return [line for chunk in [*filter(None, chunks), b""] for line in lines.feed(chunk)]


@pytest.mark.parametrize("cut", range(-2, 30))
def test_a_secret_is_masked_wherever_a_long_line_is_split(cut):
    before = "." * (LONGEST_LINE + 100)
    lines = logged(f"{before}{SECRET}{'-' * 30}\n".encode(), [len(before) + cut])
    assert len(lines) == 2 and "".join(lines) == f"{before}[KEY]{'-' * 30}"


def test_an_endless_line_of_secrets_is_logged_as_it_comes():
    lines = logged(b"a" * 8 * LONGEST_LINE, list(range(65_537, 8 * LONGEST_LINE, 65_537)))
    assert len(lines) > 6 and "".join(lines) == "[A]" * LONGEST_LINE

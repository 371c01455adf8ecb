"""Run the demo, and save the parts about hot keys as docs/demo.svg, for the README."""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

PICTURE = Path(__file__).parents[1] / "docs" / "demo.svg"
COLUMNS = 100
PARTS_SHOWN = ("1", "2", "3", "4", "5", "6")


def shown_lines(output):
    part = None
    for line in Text.from_ansi(output).split():
        if heading := re.match(r"(\d)\. ", line.plain):
            part = heading[1]
        if part in PARTS_SHOWN:
            yield line


def main():
    terminal = {**os.environ, "FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": str(COLUMNS)}
    terminal.pop("NO_COLOR", None)
    demo = [sys.executable, "-m", "swarmctl", "demo"]
    output = subprocess.run(demo, env=terminal, stdout=subprocess.PIPE, text=True, check=True).stdout
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    text = Text("\n").join(shown_lines(output))
    text.rstrip()
    console.print(text)
    # rich's template fetches a font from the web, which an image in a README may not do.
    svg = re.sub(r"\s*@font-face \{.*?\}", "", console.export_svg(title="swarmctl demo"), flags=re.DOTALL)
    PICTURE.write_text(svg, encoding="utf-8")


if __name__ == "__main__":
    main()

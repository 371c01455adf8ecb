"""A YAML file as fields that know their line.

Every scalar stays as it was typed until the reader says what it should be, so a server may be named `no` or `010`.
"""

from __future__ import annotations

import re
from pathlib import Path

import yaml

from swarmctl.fleet.inventory.durations import format_duration, parse_duration
from swarmctl.fleet.inventory.spelling import suggest
from swarmctl.fleet.inventory.text_file import read_text_file
from swarmctl.model.encoding.frozen import frozen
from swarmctl.model.errors import InvalidInput

_MAX_MERGES = 64


@frozen
class Field:
    node: yaml.Node
    file: str
    name: str
    """Its place in the document, such as "agents.count"."""
    line: int

    def refuse(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.file}, line {self.line}: {problem}")

    @property
    def is_text(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_quoted(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode) and bool(self.node.style)

    @property
    def is_empty(self) -> bool:
        node = self.node
        return isinstance(node, yaml.ScalarNode) and not node.style and node.value in ("", "~", "null", "Null", "NULL")

    def text(self) -> str:
        if not self.is_text:
            raise self.refuse(f"{self.name} must be a single value. If it is one, put it in quotes.")
        if re.search("[\0\ud800-\udfff]", self.node.value):
            raise self.refuse(f"{self.name} holds an escape that is no character of text.")
        return str(self.node.value)

    def integer(self, least: int, most: int) -> int:
        text = self.text().strip()
        if not re.fullmatch(r"\+?[0-9]{1,18}", text) or not least <= int(text) <= most:
            raise self.refuse(f"{self.name} must be a whole number from {least} to {most}, not {text[:40]!r}.")
        return int(text)

    def duration(self, least: float, most: float) -> float:
        text = self.text()
        try:
            seconds = parse_duration(text)
        except InvalidInput as error:
            raise self.refuse(f"{self.name}: {error}") from None
        if not least <= seconds <= most:
            raise self.refuse(f"{self.name} must be from {format_duration(least)} to {format_duration(most)}.")
        return seconds

    def choice(self, *known: str) -> str:
        if (text := self.text()) not in known:
            raise self.refuse(f"{self.name} can't be {text[:40]!r}. {suggest(text, known)}")
        return text

    def items(self) -> list[Field]:
        if self.is_empty:
            return []
        if not self.is_list:
            raise self.refuse(f"{self.name} must be a list: one item a line, each after a dash.")
        return [
            Field(node, self.file, f"{self.name}[{index}]", node.start_mark.line + 1)
            for index, node in enumerate(self.node.value)
        ]

    def texts(self) -> tuple[str, ...]:
        """A list of values, or one alone."""
        return (self.text(),) if self.is_text and not self.is_empty else tuple(item.text() for item in self.items())

    def entries(self) -> dict[str, Field]:
        """A mapping whose keys the user chooses."""
        entries: dict[str, Field] = {}
        mappings = [self]
        for mapping in mappings:
            own = mapping._own_entries()
            if merged := own.pop("<<", None):
                sources = merged.items() if merged.is_list else [merged]
                mappings += [Field(source.node, self.file, self.name, source.line) for source in sources]
                if len(mappings) > _MAX_MERGES:
                    raise merged.refuse(f"{self.name} merges itself, or over {_MAX_MERGES} mappings.")
            entries |= {key: field for key, field in own.items() if key not in entries}
        return entries

    def fields(self, *optional: str, required: tuple[str, ...] = ()) -> dict[str, Field]:
        """A mapping with known keys. One left empty counts as left out, and `x-…` ones can hold anchors."""
        known = (*required, *optional)
        entries = {key: field for key, field in self.entries().items() if not key.startswith("x-")}
        for key, field in entries.items():
            if key not in known:
                advice = "Put plain spaces before it, and after its colon." if re.search("[:\xa0]", key) else ""
                advice = advice or suggest(key, known)
                raise field.refuse(f"{self.name or 'the file'} has no field {key[:40]!r}. {advice}")
        given = {key: field for key, field in entries.items() if not field.is_empty}
        for key in required:
            if key not in given:
                raise entries.get(key, self).refuse(f"{self._child_name(key)} is missing.")
        return given

    def _own_entries(self) -> dict[str, Field]:
        if self.is_empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            raise self.refuse(f"{self.name or 'the file'} must hold `key: value` lines, with a space after each colon.")
        entries: dict[str, Field] = {}
        for key_node, node in self.node.value:
            line = key_node.start_mark.line + 1
            key = Field(key_node, self.file, f"a key of {self.name or 'the file'}", line).text()
            field = Field(node, self.file, self._child_name(key[:80]), line)
            if key in entries:
                raise field.refuse(f"{field.name} is given twice, first on line {entries[key].line}. Remove one.")
            entries[key] = field
        return entries

    def _child_name(self, key: str) -> str:
        return f"{self.name}.{key}" if self.name else key


def read_document(path: Path, what: str) -> Field:
    return parse_document(read_text_file(path, what), str(path))


def parse_document(text: str, file: str) -> Field:
    try:
        nodes = list(yaml.compose_all(text, Loader=yaml.BaseLoader))
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, text, file) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise InvalidInput(f"{file}, line {line}: there is a control character here. Remove it.") from None
    except RecursionError:
        raise InvalidInput(f"{file} is nested too deeply.") from None
    except (ValueError, OverflowError):
        raise InvalidInput(f"{file} holds a \\U escape that is no character. Use single quotes around it.") from None
    roots = [Field(node, file, "", node.start_mark.line + 1) for node in nodes]
    roots = [root for root in roots if not root.is_empty]
    if not roots:
        raise InvalidInput(f"{file} is empty.")
    if len(roots) > 1:
        raise roots[1].refuse("a second document starts here. Remove the `---` above it.")
    return roots[0]


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str) -> InvalidInput:
    """Without PyYAML's excerpt of the line, which could hold a secret."""
    if pasted := re.search(r"^ *(?:[\w.-]+:|-)? *\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.end()) + 1
        return InvalidInput(f"{file}, line {line}: there is a no-break space, as web pages have. Type a plain one.")
    mark = error.problem_mark or error.context_mark
    line = mark.line + 1 if mark else 1
    problem = f"this is not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line + 1 != line:
        problem += f", {error.context} that starts on line {error.context_mark.line + 1}"
    if mark and text[mark.index : mark.index + 1] == "\t":
        advice = "Use spaces in place of tabs."
    else:
        advice = "Check the indentation, and put quotes around values that hold : # * or brackets."
    return InvalidInput(f"{file}, line {line}: {problem}. {advice}")

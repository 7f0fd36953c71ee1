"""Class lists, in the forms in which training tools leave them."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bbda.errors import InputError
from bbda.files.tables import (
    CODE_FENCE,
    Content,
    Table,
    cell_of,
    ends_in_a_total,
    parse_number,
    plain_text,
    table_of,
    whole_number,
)
from bbda.files.text import lines_of, parse_yaml
from bbda.files.titles import Role, role_of, states_a_number, words_of
from bbda.names import keep_apart

_LIST_KEYS = (
    *("id2label", "names", "classes", "class_names", "labels", "label_names", "categories"),
    *("idx_to_class", "idx2label", "label2id", "class_to_idx", "class_indices", "label_map"),
)
_NAME_TITLES = ("class name", "label name", "category name", "display name", "name")
_DESCRIPTION_TITLES = ("description", "descriptions", "desc", "prompt", "text", "caption")
_COUNT_TITLES = ("count", "images", "share", "size", "n", "total", "support", "frequency")
_TITLES_OR_CLASSES = (("label",), ("name",))
_NEVER_TITLES = (("choice",), ("no", "label"), ("no", "class"), ("no", "name"))
_SYNSET = re.compile(r"n\d{8}")
_SYNSET_LINE = re.compile(r"(n\d{8})[\s,;:]+(?:(\d+)\s+)?(.+)")
_NUMBER_FIRST = re.compile(r"(?P<number>\d+)(?P<mark>\s*[,;:=|\t]|[.)] | - | )\s*(?P<name>\S.*)")
_NUMBER_LAST = re.compile(r"(?P<name>.*?\S)(?P<mark>\s*[,;:=|\t]| )\s*(?P<number>\d+)")
_YAML = re.compile(
    rf"^(?:{'|'.join(_LIST_KEYS)}):\s*(?:$|[\[{{#])|\A\s*(?:- |\[[^\]]*,[^\]]*\]\s*\Z)",
    re.MULTILINE,
)
_CODE = re.compile(r"^[\[\]{}]$|[{]$|^[{]|^\w+\s*[{]")


@dataclass(frozen=True)
class ClassList:
    """Attributes:
    names: Distinct, in the order of their stated numbers, or else as listed.
    by_id: The class for each number, stated or else counted from 0, and for each other id.
    descriptions: The words that describe a class, for those that have any.
    """

    names: list[str] = field(default_factory=list)
    by_id: dict[str, str] = field(default_factory=dict)
    descriptions: dict[str, str] = field(default_factory=dict)


class ListedClass(NamedTuple):
    name: str
    number: str | None = None
    other_id: str | None = None
    description: str = ""


def class_list_of(entries: Iterable[ListedClass], origin: str) -> ClassList:
    listed = [entry for entry in entries if entry.name]
    if any(entry.number is not None for entry in listed):
        by_number: dict[int, ListedClass] = {}
        for entry in listed:
            if entry.number is None:
                raise InputError(f"{origin} numbers some classes, but not {entry.name!r}.")
            if (first := by_number.setdefault(int(entry.number), entry)).name != entry.name:
                raise InputError(
                    f"{origin} gives the number {entry.number} to both {first.name!r} and "
                    f"{entry.name!r}. Correct one."
                )
        numbered = sorted(by_number.items())
    else:
        numbered = list(enumerate(listed))
    result = ClassList(keep_apart(entry.name for _, entry in numbered))
    for name, (number, entry) in zip(result.names, numbered, strict=True):
        result.by_id.update(dict.fromkeys(filter(None, (str(number), entry.other_id)), name))
        if entry.description:
            result.descriptions[name] = entry.description
    return result


def listed_in(content: Content) -> list[ListedClass]:
    """The classes in a file, in its own order."""
    if content.text is None:
        return _from_structure(content.structure, content.origin)
    if content.file and _YAML.search(content.text):
        return _from_structure(parse_yaml(content.file, content.text), content.origin)
    if table := table_of(content, is_class_title):
        first, table = table.peek(1)
        is_header = first or sum(map(is_class_title, table.header)) > 1
        if is_header and not any(map(whole_number, table.header)):
            return _from_table(table)
    is_csv = content.file is not None and content.file.suffix.lower() == ".csv"
    return _from_lines(content.text, content.origin, is_csv)


def is_class_title(title: str) -> bool:
    is_number = len(words_of(title)) == 1 and states_a_number(title)
    return role_of(title) is Role.LABEL or (is_number and title.casefold() != "no")


def split_names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader(lines_of(line), delimiter=delimiter, skipinitialspace=True), [])
    return [plain_text(cell.strip()) for cell in cells if cell.strip()]


def _from_table(table: Table) -> list[ListedClass]:
    rows = [[plain_text(cell.strip()) for cell in cells] for _, cells in table.full_rows()]
    if not rows:
        return []
    columns = range(len(table.header))
    words = table.column(*_DESCRIPTION_TITLES)
    numeric = [at for at in columns if _holds_numbers(table.header[at], [row[at] for row in rows])]
    synsets = [at for at in columns if all(_SYNSET.fullmatch(row[at]) for row in rows)]
    texts = [at for at in columns if at not in (*numeric, *synsets, words)]
    titled = [at for at in map(table.column, _NAME_TITLES) if at is not None]
    titled += [at for at in columns if role_of(table.header[at]) is Role.LABEL]
    titled.sort(key=lambda at: states_a_number(table.header[at]))
    choices = [at for at in titled if at in texts] or (texts if len(texts) == 1 else [])
    if not choices and not texts:  # the classes are called by numbers, or only described
        unnumbered = [at for at in titled if not states_a_number(table.header[at])]
        choices = unnumbered or [at for at in (words,) if at is not None]
    if not choices:
        raise InputError(
            f"{table.origin} has the columns {', '.join(table.header)}. "
            "Call the one with the classes `name`."
        )
    name = choices[0]
    rows = [row for row in rows if row[name]]
    counts = table.column(*_COUNT_TITLES)
    if counts is not None and ends_in_a_total(
        [row[name] for row in rows], [parse_number(row[counts]) for row in rows]
    ):
        rows.pop()
    number = _number_column(table, rows, [at for at in numeric if at != name])
    return [
        ListedClass(
            row[name],
            None if number is None else whole_number(row[number]),
            row[synsets[0]] if synsets else None,
            "" if words in (None, name) else row[words],
        )
        for row in rows
    ]


def _holds_numbers(title: str, cells: list[str]) -> bool:
    """A slip in a column of ids must not turn it into text, whose order would count for nothing."""
    filled = list(filter(None, cells))
    count = sum(whole_number(cell) is not None for cell in filled)
    return count == len(filled) or (states_a_number(title) and 2 * count > len(filled))


def _number_column(table: Table, rows: list[list[str]], numeric: list[int]) -> int | None:
    """The column that numbers the classes: `class_id` or `label` before `index`, before `id`."""

    def rank(at: int) -> int | None:
        title = table.header[at]
        if role_of(title) in (Role.LABEL, Role.TRUTH):
            return 0
        if states_a_number(title):
            return 1 if {"index", "idx"} & set(words_of(title)) else 2
        is_count = not set(_COUNT_TITLES).isdisjoint(words_of(title))
        return 3 if _counts_up([row[at] for row in rows]) and not is_count else None

    filled = [at for at in numeric if any(row[at] for row in rows)]
    ranks = {at: place for at in filled if (place := rank(at)) is not None}
    return min(ranks, key=ranks.__getitem__, default=None)


def _counts_up(cells: Sequence[str]) -> bool:
    """Whether the cells are 0, 1, 2... or 1, 2, 3..., in any order."""
    numbers = sorted(int(whole_number(cell) or -1) for cell in cells)
    return any(numbers == list(range(first, first + len(cells))) for first in (0, 1))


def _from_structure(structure: Any, origin: str) -> list[ListedClass]:
    if isinstance(structure, Mapping):
        inner = [key for key in _LIST_KEYS if isinstance(structure.get(key), Mapping | list)]
        structure = structure[inner[0]] if inner else structure
    if table := table_of(Content(origin, structure=structure), is_class_title):
        return _from_table(table)
    if isinstance(structure, Mapping):
        listed = _from_mapping(structure, origin)
    else:
        listed = list(map(_from_item, structure)) if isinstance(structure, list | tuple) else [None]
    if None in listed:
        raise InputError(
            f'{origin} must hold a list of names, or an object such as {{"0": "cat", "1": "dog"}}.'
        )
    return list(filter(None, listed))


def _from_item(item: Any) -> ListedClass | None:
    """A name, or a pair of a name and its number or synset."""
    if isinstance(item, str | int | float):
        return ListedClass(cell_of(item).strip())
    if not isinstance(item, list | tuple) or not all(isinstance(part, str | int) for part in item):
        return None
    numbers = [str(part) for part in item if isinstance(part, int)]
    synsets = [part for part in item if _SYNSET.fullmatch(str(part))]
    names = [part.strip() for part in item if isinstance(part, str) and part not in synsets]
    if len(names) == 2 and not numbers and names[0].isdecimal():
        numbers, names = names[:1], names[1:]
    if len(names) != 1:
        return None
    return ListedClass(names[0], next(iter(numbers), None), next(iter(synsets), None))


def _from_mapping(mapping: Mapping[Any, Any], origin: str) -> list[ListedClass | None]:
    keys, values = [cell_of(key).strip() for key in mapping], list(mapping.values())
    numbers = [whole_number(key.removeprefix("LABEL_")) for key in keys]
    if all(isinstance(value, Mapping) for value in values):
        title = "index" if all(numbers) else "name"
        records = [{title: key, **value} for key, value in zip(keys, values, strict=True)]
        return list(_from_structure(records, origin))
    cells = [cell_of(value).strip() if isinstance(value, str | int) else "" for value in values]
    # Keras numbers folders called 1, 10 and 2 as {"1": 0, "10": 1, "2": 2}.
    is_keras = all(isinstance(value, int) for value in values) and _counts_up(cells)
    is_keras = is_keras and all(isinstance(key, str) for key in mapping)
    if all(map(whole_number, cells)) and (is_keras or not all(numbers)):
        return [ListedClass(key, whole_number(cell)) for key, cell in zip(keys, cells, strict=True)]
    if all(numbers):
        items = zip(map(_from_item, values), numbers, strict=True)
        return [item and item._replace(number=number) for item, number in items]
    if all(map(_SYNSET.fullmatch, keys)):
        return [ListedClass(cell, other_id=key) for key, cell in zip(keys, cells, strict=True)]
    is_text = all(isinstance(value, str | None) for value in values)
    if is_text and 2 * sum(" " in cell for cell in cells) > sum(map(bool, cells)):
        return [ListedClass(key, description=cell) for key, cell in zip(keys, cells, strict=True)]
    return [None]


def _from_lines(text: str, origin: str, is_csv: bool) -> list[ListedClass]:
    lines = [line.strip().strip(",;").strip() for line in lines_of(text)]
    lines = [line for line in lines if line and not line.startswith(("# ", "sep=", CODE_FENCE))]
    if len(lines) == 1:
        return list(map(ListedClass, split_names(lines[0], max(",;\t", key=lines[0].count))))
    if code := next(filter(_CODE.search, lines), None):
        raise InputError(f"{origin}: {code[:60]!r} is not a class's name. Write one name a line.")
    lines = _below_the_title(lines, origin, is_csv)
    if lines and all(synsets := list(map(_SYNSET_LINE.fullmatch, lines))):
        return [ListedClass(_unquoted(match[3]), match[2], match[1]) for match in synsets if match]
    if numbered := _numbered(lines):
        return numbered
    # A comma is part of a name here, as in ImageNet's "tench, Tinca tinca".
    return [ListedClass(_unquoted(line)) for line in lines]


def _below_the_title(lines: list[str], origin: str, is_csv: bool) -> list[str]:
    """The lines without a title such as `class`. In a CSV file, others may stand above it."""
    for position, line in enumerate(lines[: 3 if is_csv else 1]):
        title = line.strip('"')
        words = words_of(title)
        is_title = role_of(title) is Role.LABEL and not re.search(r"\d", title)
        if not is_title or words in _NEVER_TITLES:
            continue
        if words in _TITLES_OR_CLASSES and (position or not is_csv):
            raise InputError(
                f"{origin}: {title!r} may be a class, or the title of the list. If it is the "
                "title, delete it. If it is a class, put the title `class` above the list."
            )
        return lines[position + 1 :]
    return lines


def _numbered(lines: list[str]) -> list[ListedClass]:
    """The lines' names and numbers, unless the numbers are part of the names, as in `10 mph`."""
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        found = [pattern.fullmatch(re.sub(r'^"(\d+)"|"(\d+)"$', r"\1\2", line)) for line in lines]
        matches = [match for match in found if match]
        if len(matches) < 2 or not all(found[len(found) - len(matches) :]):
            continue
        numbers = [match["number"] for match in matches]
        is_marked = all(match["mark"] != " " for match in matches)
        is_varied = 2 * len({match["name"] for match in matches}) > len(matches)
        has_titles = len(matches) < len(lines)
        if has_titles and not (is_marked and _counts_up(numbers)):
            continue
        if is_marked or (is_varied and (_counts_up(numbers) or "0" in numbers)):
            return [ListedClass(_unquoted(m["name"]), whole_number(m["number"])) for m in matches]
    return []


def _unquoted(name: str) -> str:
    if len(name) > 2 and name[0] == name[-1] == "'":
        return name[1:-1]
    return "".join(split_names(name, "\x1f"))

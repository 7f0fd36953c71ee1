"""Reads what the user says about classes: their list, a map onto them, and their shares."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence

from bbda.errors import InputError
from bbda.files.class_lists import (
    ClassList,
    ListedClass,
    class_list_of,
    is_class_title,
    listed_in,
    split_names,
)
from bbda.files.storage import user_path
from bbda.files.tables import (
    MISSING,
    Content,
    Table,
    TableSource,
    cell_of,
    ends_in_a_total,
    open_content,
    parse_number,
    plain_text,
    records_table,
    table_of,
)
from bbda.files.titles import words_of
from bbda.names import MAX_CLASSES, TOO_MANY_CLASSES

_LONGEST_FILE_NAME = 255
_API_TITLES = ("api label", "source label", "source", "from", "old label", "old", "label")
_OWN_TITLES = ("my class", "new label", "new class", "new", "to", "target", "class", "class name")
_NAME_TITLES = ("class", "class name", "name", "label", "category")
_SHARE_TITLES = (
    *("share", "proportion", "fraction", "percent", "percentage", "prior", "frequency"),
    *("count", "counts", "images", "n", "number", "weight"),
)
_GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")


def read_classes(given: Sequence[str]) -> ClassList:
    """The value of `--classes`: several names, `a,b,c`, or one file."""
    names = [str(name).strip() for name in ([given] if isinstance(given, str) else given)]
    listed, origin = list(map(ListedClass, names)), "--classes"
    if len(names) == 1:
        is_file = len(names[0].encode()) < _LONGEST_FILE_NAME and user_path(names[0]).is_file()
        if is_file or "," not in names[0]:
            content = open_content(names[0], origin)
            listed, origin = listed_in(content), content.origin
        else:
            listed = list(map(ListedClass, split_names(names[0], ",")))
    if len(listed) > MAX_CLASSES:
        raise InputError(f"--classes cannot be used: {TOO_MANY_CLASSES}.")
    classes = class_list_of(listed, origin)
    if names and len(classes.names) < 2:
        raise InputError(
            f"--classes needs at least two classes, but {names[0]} has {len(classes.names)}."
        )
    return classes


def read_class_list(given: Sequence[str]) -> list[str]:
    """The names in `--classes`, in the model's order."""
    return read_classes(given).names


def read_class_descriptions(given: Sequence[str]) -> dict[str, str]:
    """Each class's description in words, for the classes of `--classes` that have one."""
    return read_classes(given).descriptions


def read_class_map(source: TableSource) -> dict[str, str]:
    """{the API's label: the user's class}. A row with no class is left out."""
    content = open_content(source, "--class-map")
    table = _titled(content, _API_TITLES, ("label", "class"))
    columns = _two_columns(table, _API_TITLES, _OWN_TITLES) if table else None
    if table is None or columns is None:
        raise InputError(
            f"{content.origin} needs the header label,class: the API's label, then your class."
        )
    mapping: dict[str, str] = {}
    for number, label, name in _pairs(table, columns):
        if label and name not in MISSING and mapping.setdefault(label, name) != name:
            raise table.error(
                number, f"{label!r} is mapped to both {mapping[label]!r} and {name!r}. Keep one"
            )
    if not mapping:
        raise InputError(f"{content.origin} maps no label to a class.")
    return mapping


def read_class_shares(source: TableSource) -> dict[str, float]:
    """Each class's share, count or percentage, as written: they are not made to sum to 1."""
    content = open_content(source, "--class-shares")
    table = _titled(content, _NAME_TITLES, ("class", "share"))
    columns = _two_columns(table, _NAME_TITLES, _SHARE_TITLES) if table else None
    if table and columns is None and len(table.header) == 2 and is_class_title(table.header[0]):
        columns = 0, 1
    if table is None or columns is None:
        raise InputError(f"{content.origin} needs the header class,share or class,count.")
    rows = list(_pairs(table, columns))
    shares: dict[str, float] = {}
    for number, name, cell in rows:
        share = parse_number(cell.removesuffix("%"))
        if share is None or not 0 <= share < math.inf:
            raise table.error(number, f"{cell!r} is not a share, a count or a percentage")
        if content.text and _GROUPED_DIGITS.fullmatch(cell) and _has_counts(rows):
            raise table.error(number, f"{cell!r} may be thousands or a fraction. Write it plainly")
        if cell.endswith("%") != rows[0][2].endswith("%") and share:
            raise table.error(number, "percentages are mixed with other numbers. Use one kind")
        if not name or shares.setdefault(name, share) != share:
            raise table.error(number, f"{name!r} has two shares" if name else "the class is empty")
    if ends_in_a_total(list(shares), list(shares.values())):
        shares.popitem()
    if not any(shares.values()):
        raise InputError(f"{content.origin} gives no class a share above zero.")
    return shares


def _has_counts(rows: list[tuple[int, str, str]]) -> bool:
    return any(cell.isdecimal() and int(cell) > 0 for _, _, cell in rows)


def _titled(content: Content, keys: Sequence[str], header: tuple[str, str]) -> Table | None:
    """The content's table. A dict becomes one under `header`, and a list in it is its members."""
    spellings = set(map(words_of, keys))
    table = table_of(content, lambda title: words_of(title) in spellings)
    if table or not isinstance(content.structure, Mapping):
        return table
    pairs: list[tuple[object, object]] = []
    for key, value in content.structure.items():
        if isinstance(value, Mapping):
            return None
        is_group = isinstance(value, list | tuple | set)
        pairs += [(member, key) for member in value] if is_group else [(key, value)]
    records = [dict(zip(header, map(cell_of, pair), strict=True)) for pair in pairs]
    return records_table(content.origin, records)


def _two_columns(
    table: Table, firsts: Sequence[str], seconds: Sequence[str]
) -> tuple[int, int] | None:
    first, second = table.column(*firsts), table.column(*seconds)
    return None if first is None or second is None else (first, second)


def _pairs(table: Table, columns: tuple[int, int]) -> Iterator[tuple[int, str, str]]:
    for number, cells in table.full_rows():
        first, second = (plain_text(cells[at].strip()) for at in columns)
        yield number, first, second

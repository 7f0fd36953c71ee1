"""Class names: matching their spellings, keeping equal ones apart, and naming them in messages."""

import difflib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

MAX_CLASSES = 30_000
TOO_MANY_CLASSES = f"there are more than {MAX_CLASSES:,} classes, which is bbda's limit"

UNKNOWN = "unknown"
"""The label of an image that belongs to none of the source's classes."""

_NAMES_SHOWN = 8
_SPLIT = re.compile(
    r"(?:.*[\W_])?(?:(?P<train>train(?:ing|val)?)|(?P<valid>val(?:id|idation)?|dev)"
    r"|(?P<test>test(?:ing)?|eval(?:uation)?|holdout))[\W_]?(?:set|data|split|images)?[\W_]?\d*",
    re.IGNORECASE,
)
_SEPARATORS = re.compile(r"(?<=\w)[\s_\-]+(?=\w)")
_BETWEEN_DIGITS = re.compile(r"(?<=\d)[\s_\-]+(?=\d)")


def spelling_key(name: str) -> str:
    """What is left of a name without letter case, word separators and Unicode form.

    Numbers stay apart: `1-11` is `1_11`, but neither `11-1` nor `111`.
    """
    folded = unicodedata.normalize("NFKC", name).casefold().strip()
    return _SEPARATORS.sub("", _BETWEEN_DIGITS.sub("\0", folded))


def split_of(folder: str) -> str | None:
    """`train`, `valid` or `test`, if a folder's name says so, as `seg_train` or `val2017` does."""
    match = _SPLIT.fullmatch(folder)
    return match.lastgroup if match else None


def keep_apart(names: Iterable[str]) -> list[str]:
    """Number repeated names in order: `crane`, `crane (2)`."""
    names = list(names)
    taken, seen = set(names), Counter[str]()
    distinct = []
    for name in names:
        seen[name] += 1
        while seen[name] > 1 and f"{name} ({seen[name]})" in taken:
            seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def written_labels(classes: Sequence[str], detects_unknown: bool) -> list[str]:
    """The label written for each class. Beside rejections, a class `unknown` is renamed."""
    return keep_apart(
        f"{name} (class)" if detects_unknown and spelling_key(name) == UNKNOWN else name
        for name in classes
    )


def suggestion(name: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """` Did you mean 'x'?` for the closest choice, or nothing when none is close."""
    close = difflib.get_close_matches(name, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]!r}?" if close else ""


def some_of(names: Sequence[str]) -> str:
    """The first few names, for a message. They are quoted, since a name may hold a comma."""
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {rest:,} more" if rest > 0 else "")


class ClassIndex:
    """Finds a class by its exact name or, where only one class fits, by another spelling."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(classes)}
        self._by_spelling: dict[str, list[int]] = {}
        for index, name in enumerate(classes):
            self._by_spelling.setdefault(spelling_key(name), []).append(index)

    def candidates(self, name: str) -> list[int]:
        """The classes that `name` may mean: none, one, or several if it is ambiguous."""
        if name in self._exact:
            return [self._exact[name]]
        return self._by_spelling.get(spelling_key(name), [])

"""Finds the class in what a chat model wrote: a letter, a name, JSON or a sentence."""

import json
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from bbda.names import ClassIndex, spelling_key
from bbda.sources.reading import fields

Token = tuple[str, dict[str, float]]
"""A token of the reply, and the log-probability of each token that might have stood there."""

_DECORATION = " \t\r\n.,:;!()[]{}*_\"'`$▁Ġ"
_THINKING = re.compile(
    r"^.*(</think\w*>|</thought>|◁/think▷|\[/THINK\]|<\|channel\|>final<\|message\|>)", re.S | re.I
)
_STILL_THINKING = re.compile(r"\s*(<think\w*>|<thought>|◁think▷|\[THINK\])", re.I)
_MARKUP = re.compile(r"<\|[^|]*\|>|</?(answer|s|end_of_\w+)>|```\w*")
_LEAD_IN = re.compile(
    r"(?:answer|class|category|label|option|choice|letter)\**\s*(?:is\b:?|:|=)|\\boxed", re.I
)
# "B", "(B)", "B - mug" and "Option B" choose a letter. "A dog" and "I cannot tell" do not.
_LETTER = re.compile(
    r"[\W_]*(?:(?i:option|choice|letter|class)\W+)?([A-Za-z])"
    r"(?=$|[.,:)\]}*\"`](?![a-zA-Z]\.)|\s*\n|\s+[-–—(:=]|\s+(?:because|since|is)\b)"
)
_LETTER_IN_A_SENTENCE = re.compile(r"(?:\(|\*\*|\b(?i:option|choice|letter) )([A-Z])(?![\w ]\w)\b")
_DECLINES = re.compile(
    r"\b(sorry|unable|unsure|whether|none of|either|(cannot|can['’]t|not) "
    r"(\w+ )?(tell|say|sure|certain|help|assist|identify|determine|classify|see|able))\b",
    re.I,
)
_CLAUSE_END = re.compile(r"[,;:!?\n]|\.(?:\s|$)|\bbut\b")
_DENIALS = frozenset(
    ["not", "no", "never", "neither", "nor", "without", "than", "instead", "unlike"]
)
_WORDS = re.compile(r"[^\W_]+(?:['’]t)?")


class Choice(NamedTuple):
    said: str
    """The reply without the model's thinking."""
    name: str | None = None
    letter_at: int | None = None
    """Where in `said` the class's letter stands, if it was chosen by its letter."""


class ProseReader:
    def __init__(self, classes: Sequence[str], letters: Mapping[str, str]) -> None:
        self.letters, self._classes, self._index = letters, classes, ClassIndex(classes)
        self._by_words = defaultdict[tuple[str, ...], set[str]](set)
        for name in classes:
            self._by_words[_words(name)].add(name)
        self._longest = max(map(len, self._by_words))

    def read(self, text: str) -> Choice:
        """A reply that declines, hedges, or names several classes chooses none."""
        said = _MARKUP.sub("", _THINKING.sub("", text)).strip()
        if _STILL_THINKING.match(said):
            return Choice("")
        if (value := _json_answer(said)) is not None:
            by_letter = self.letters.get(value) if len(value) == 1 else None
            return Choice(said, by_letter or self._exactly(value) or self.read(value).name)
        if len(said.strip(_DECORATION)) > 1 and (name := self._exactly(said)):
            return Choice(said, name)
        starts = [found.end() for found in _LEAD_IN.finditer(said)]
        for start in [*starts[-1:], 0]:
            if choice := self._read_from(said, start):
                return choice
        return Choice(said)

    def _read_from(self, said: str, start: int) -> Choice | None:
        rest = said[start:].lstrip().partition("\n")[0]
        found = _LETTER.match(said, start)
        if found and (name := self.letters.get(found[1].upper())):
            # "B - bike", where B is the mug, or "A, B", is no one answer.
            after = said[found.end() :].partition("\n")[0]
            other = self._exactly(after.lstrip(" -–—")) or self.letters.get(
                after.strip(_DECORATION)
            )
            return Choice(said, name, found.start(1)) if other in (None, name) else Choice(said)
        if name := self._exactly(rest):
            return Choice(said, name)
        if _DECLINES.search(said, start):
            return None
        names = self._mentioned(said[start:])
        if start and len(names) > 1:  # the answer may be followed by reasons that name others
            names = self._mentioned(_CLAUSE_END.split(rest)[0])
        for found in _LETTER_IN_A_SENTENCE.finditer(said, start):
            names |= {self.letters[found[1]]} if found[1] in self.letters else set()
        return Choice(said, names.pop()) if len(names) == 1 else None

    def _exactly(self, text: str) -> str | None:
        found = self._index.candidates(text) or self._index.candidates(text.strip(_DECORATION))
        return self._classes[found[0]] if len(found) == 1 else None

    def _mentioned(self, text: str) -> set[str]:
        """The classes that a text names and does not deny. "Hot dog" does not name "dog" too."""
        names = set()
        for clause in _CLAUSE_END.split(text):
            words, at = _words(clause), 0
            while at < len(words):
                length, found = self._longest_name(words[at : at + self._longest])
                if not found and (words[at] in _DENIALS or words[at].endswith(("'t", "’t"))):
                    break
                names |= set() if words[at - 1 : at] in (("i",), ("we",)) else found  # "I can"
                at += length
        return names

    def _longest_name(self, words: tuple[str, ...]) -> tuple[int, set[str]]:
        for length in range(len(words), 0, -1):
            *first, last = words[:length]
            for form in (last, last.removesuffix("s"), last.removesuffix("es")):
                is_lone_letter = not first and len(form) < 2 and not form.isdecimal()
                if not is_lone_letter and (names := self._by_words.get((*first, form))):
                    return length, names
        return 1, set()


def _words(text: str) -> tuple[str, ...]:
    return tuple(_WORDS.findall(unicodedata.normalize("NFKC", text).casefold()))


def _json_answer(text: str) -> str | None:
    with suppress(ValueError, RecursionError):
        record = json.loads(text[text.index("{") : text.rindex("}") + 1])
        keys = fields.keys_for(record, ("answer", *fields.NAME, "letter", "choice"))
        return str(record[keys[0]]).strip() if keys else None
    return None


def letter_probabilities(
    choice: Choice, tokens: Sequence[Token], letters: Mapping[str, str]
) -> dict[str, float]:
    """Each class's probability, from the token at which the model chose its letter.

    The tokens may begin with the model's thinking, so the answer is found from their end. If they
    do not end with it, they say nothing about the answer, and there are no scores.
    """
    if choice.letter_at is None or not tokens:
        return {}
    # Tokenizers differ in how they write spaces, so only letters and digits are compared.
    to_match, tail = _bare(choice.said[choice.letter_at :]), ""
    earlier = list(tokens)
    while earlier and len(tail) < len(to_match):
        text, alternatives = earlier.pop()
        tail = _bare(_MARKUP.sub("", text)) + tail
    probabilities = defaultdict[str, float](float)
    if tail == to_match and len(_bare(text)) == 1:
        for other, log_probability in alternatives.items():
            if name := letters.get(other.strip(_DECORATION).upper()):
                probabilities[name] += math.exp(min(log_probability, 0))
    return probabilities if choice.name in probabilities else {}


def _bare(text: str) -> str:
    return spelling_key("".join(_WORDS.findall(re.sub("[▁ĠĊ]", "", text))))

"""Checks a source's answers as they come in, and stops the run at those that cannot be right."""

from itertools import islice

from bbda.errors import SourceError
from bbda.sources.caching.logs import Entry
from bbda.sources.caching.trust import Entries, TrustedCache
from bbda.sources.reading.plausibility import FIRST_ANSWERS, VocabularyWatch, why_implausible
from bbda.sources.reading.scores import RawAnswer, is_vector
from bbda.sources.reading.vocabulary import Vocabulary

_CHECKED_AT = (12, 24, 40, 100, FIRST_ANSWERS)
_ABSTENTIONS_AT_THE_START = 20


class AnswerChecks:
    def __init__(self, name: str, vocabulary: Vocabulary, cache: TrustedCache) -> None:
        self.has_vocabulary_changed = False
        self._name, self._vocabulary, self._cache = name, vocabulary, cache
        self._watch = VocabularyWatch()
        self._first: list[RawAnswer] = []
        self._abstentions = 0

    def check_first(self, entries: Entries) -> None:
        """Check the answers at hand, before any are added to them."""
        answers = (entry.scores for entry in entries.values() if entry.scores.labels)
        self._first = list(islice(answers, FIRST_ANSWERS))
        self._check_plausible()

    def check_next(self, entry: Entry, earlier: Entries, pinned: str | None, is_chat: bool) -> None:
        version = pinned or next(iter(earlier.values()), entry).version
        if entry.version != version:
            raise self._cache.versions_differ([version, entry.version])
        if not entry.scores.labels:
            self._abstentions += 1
            if not self._first and self._abstentions >= _ABSTENTIONS_AT_THE_START:
                raise SourceError(
                    f"{self._name} gave no answer for the first {self._abstentions} images: "
                    f"{why_unanswered(entry)}. Repeat the command to try the next ones."
                )
            return
        if not self._first and is_vector(entry.scores):  # a wrong --classes stops the run here
            self._vocabulary.names(entry.scores.labels, is_whole=True)
        if len(self._first) < FIRST_ANSWERS:
            self._first.append(entry.scores)
            if len(self._first) in _CHECKED_AT:
                self._check_plausible()
        if not is_chat and (change := self._watch.why_changed(entry.scores)):
            self.has_vocabulary_changed = True
            raise SourceError(
                f"The labels of {self._name} changed in the middle of the run, {change}. Its "
                "model may have been replaced. Repeat the command to go on with the new one."
            )

    def _check_plausible(self) -> None:
        expected = [*self._vocabulary.listed, *self._vocabulary.mapping]
        if problem := why_implausible(self._first, expected):
            raise SourceError(
                f"The answers of {self._name} cannot be right: {problem}. Say where the class and "
                "its score are, under [reply] in a description. If these are its classes, list "
                "them with --classes."
            )


def why_unanswered(entry: Entry) -> str:
    return "the black box named no class" + (f" ({entry.text!r})" if entry.text else "")

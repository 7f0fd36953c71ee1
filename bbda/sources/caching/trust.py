"""Decides which cached answers may be used: those of the model that is behind the source now.

Each model that has answered a question has a log of its own. A log is trusted if its model is known
to be the present one. Where that is in doubt, the source is asked again about a few of its images.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from bbda.errors import SourceError
from bbda.names import some_of
from bbda.settings.querying import QuerySettings
from bbda.sources.caching.identity import Identity
from bbda.sources.caching.logs import AnswerLog, AnswerLogs, Entry
from bbda.sources.caching.recognition import recognise
from bbda.sources.reading.plausibility import FIRST_ANSWERS, are_ranks, why_implausible
from bbda.sources.reading.scores import RawAnswer

logger = logging.getLogger(__name__)

Entries = dict[int, Entry]
"""By the index of the image."""


@dataclass(eq=False)
class LogContents:
    """What one log holds about some images. `is_trusted` is None if nothing says whose it is."""

    log: AnswerLog
    is_trusted: bool | None
    by_version: dict[str | None, Entries] = field(default_factory=dict)
    failed: set[int] = field(default_factory=set)


class TrustedCache:
    """A source's logs of answers, and what this run knows about whose answers they hold.

    Args:
        current_version: The model's version, if that can be learnt without sending an image.
        is_chat: Chat models sample, and format 1 took their cut-off replies for abstentions.
    """

    def __init__(
        self,
        name: str,
        identity: Identity,
        settings: QuerySettings,
        current_version: Callable[[], str | None],
        is_chat: bool,
    ) -> None:
        self._files = AnswerLogs(settings.cache_dir, identity, name)
        self.lock = self._files.lock
        self._name, self._is_opaque, self._is_chat = name, identity.is_opaque, is_chat
        self._pinned, self._current_version = settings.model_version, current_version
        self._found: dict[Path, bool] = {}  # what this run has seen for itself
        self._has_announced = False

    def read(self, index_of: Mapping[str, int]) -> list[LogContents]:
        """What each log holds about the images that have these keys."""
        logs = []
        for log in self._files.logs():
            contents = LogContents(log, self._found.get(log.folder, self._files.verdict(log)))
            for key, entry in log.read(index_of):
                if entry.failed:
                    contents.failed.add(index_of[key])
                elif self._is_opaque and entry.version:
                    break  # a namesake's log of format 1, which belongs to a --model-version
                elif entry.scores.labels or entry.text or not self._is_chat:
                    contents.by_version.setdefault(entry.version, {})[index_of[key]] = entry
            if log.about.get("format_version") == 1 and log.folder not in self._found:
                self._adopt(contents)
            logs.append(contents)
        return logs

    def entries(self, logs: list[LogContents]) -> Entries:
        """The trusted entries, which are all of one version of the model."""
        by_version: dict[str | None, Entries] = {}
        for contents in logs:
            for version, entries in contents.by_version.items() if contents.is_trusted else ():
                by_version[version] = entries | by_version.get(version, {})
        if stated := self._stated_version(by_version):
            if by_version and stated not in (*by_version, self._pinned) and not self._has_announced:
                self._has_announced = True
                earlier = some_of([version or "unnamed" for version in by_version])
                logger.warning(
                    f"The model behind {self._name} is now version {stated}, so the cached answers "
                    f"of {earlier} are not used."
                )
            return by_version.get(stated, {})
        if len(by_version) > 1:
            raise self.versions_differ(list(by_version))
        return next(iter(by_version.values()), {})

    def is_in_doubt(self, logs: list[LogContents], will_call: Callable[[], bool]) -> bool:
        """Whether the source must be checked before the cached answers are used.

        `will_call` says whether new answers are about to join them.
        """
        trusted = self.entries(logs).keys()
        for contents in logs:
            entries = self._latest(contents)
            if contents.log.folder in self._found or not entries:
                continue
            if contents.is_trusted:
                is_doubtful = not self._stated_version(contents.by_version) and will_call()
            else:
                is_doubtful = bool(entries.keys() - trusted) and (
                    contents.is_trusted is None or will_call()
                )
            if is_doubtful or self._is_opaque:
                return True
        return False

    def check(self, logs: list[LogContents], ask: Callable[[Entries], Entries]) -> Entries:
        """Ask again about a few images, and settle which logs are trusted.

        `ask` takes the cached entries of the images to send. Returns the new entries.
        """
        compared = {contents: entries for contents in logs if (entries := self._latest(contents))}
        order = sorted(
            compared, key=lambda contents: (contents.is_trusted is False, -len(compared[contents]))
        )
        fresh: Entries = {}

        def ask_for_answers(images: list[int]) -> dict[int, RawAnswer]:
            cached = {at: next(e[at] for e in compared.values() if at in e) for at in images}
            answered = ask(cached) if images else {}
            fresh.update(answered | fresh)
            return _answers(answered)

        # An abstention says little: a model at its threshold may well answer the next time.
        cached = [_answers(compared[contents]) for contents in order]
        cached = [{at: a for at, a in answers.items() if a.labels} or answers for answers in cached]
        verdicts = dict(zip(order, recognise(cached, ask_for_answers, self._is_chat), strict=True))
        for contents in order:
            versions = {entry.version for entry in [*fresh.values(), *compared[contents].values()]}
            if len(versions - {None}) > 1:  # for a trusted log the run stops, and the user chooses
                verdicts[contents] = bool(contents.is_trusted)
        outdated = [
            contents for contents in order if contents.is_trusted and verdicts[contents] is False
        ]
        for contents in logs:
            verdict = verdicts.get(contents)
            if verdict is None and not (self._is_opaque or (outdated and contents.is_trusted)):
                verdict = contents.is_trusted
            if contents in verdicts or contents.is_trusted:
                self._settle(contents, verdict)
        if outdated or not any(verdicts.values()):
            self._report(verdicts, bool(outdated))
        return fresh

    def log_to_extend(self, logs: list[LogContents]) -> LogContents:
        """The log that new answers belong in. It is added to `logs` if it is new."""
        for contents in logs:
            if self._is_opaque and contents.is_trusted and contents.log.folder not in self._found:
                # It holds none of these images, so it cannot be checked.
                self._settle(contents, None)
        if not any(contents.is_trusted for contents in logs):
            logs.append(LogContents(self._files.new_log(), True))
        contents = next(contents for contents in reversed(logs) if contents.is_trusted)
        self._settle(contents, True)
        return contents

    def doubt(self, contents: LogContents) -> None:
        """Have the next run check this log before it uses it."""
        self._files.record(contents.log, None)
        del self._found[contents.log.folder]

    def versions_differ(self, versions: list[str | None]) -> SourceError:
        names = [version or "unnamed" for version in versions]
        newest = next(version for version in reversed(versions) if version)
        return SourceError(
            f"The model behind {self._name} has changed: its answers are from the versions "
            f"{some_of(names)}, which must not be mixed. All are kept. Choose one, for example "
            f"with --model-version {newest}."
        )

    def _stated_version(self, by_version: Mapping[str | None, Entries]) -> str | None:
        return self._pinned or (self._current_version() if any(by_version) else None)

    def _latest(self, contents: LogContents) -> Entries:
        if stated := self._stated_version(contents.by_version):
            return contents.by_version.get(stated, {})
        return next(reversed(contents.by_version.values()), {})

    def _settle(self, contents: LogContents, verdict: bool | None) -> None:
        contents.is_trusted = self._found[contents.log.folder] = bool(verdict)
        self._files.record(contents.log, verdict)

    def _adopt(self, contents: LogContents) -> None:
        """File a log of format 1 under its question, unless it looks like a misread reply."""
        entries = islice(self._latest(contents).values(), FIRST_ANSWERS)
        answers = [entry.scores for entry in entries if entry.scores.labels]
        has_json = any(label[0] in "[{" for answer in answers for label in answer.labels)
        if has_json or (len(answers) > 2 and are_ranks(answers)) or why_implausible(answers):
            contents.is_trusted = None
        elif contents.is_trusted and answers:
            with suppress(OSError):  # a cache that cannot be written to can still be read
                self._files.record(contents.log, True)

    def _report(self, verdicts: Mapping[LogContents, bool | None], was_trusted: bool) -> None:
        if was_trusted:
            logger.warning(
                f"The model behind {self._name} has changed: asked again about a few images, it "
                "gave other answers. The cached ones are kept, but not used."
            )
        elif False in verdicts.values():
            logger.info(f"{self._name} is not the model whose answers are cached.")


def _answers(entries: Entries) -> dict[int, RawAnswer]:
    return {index: entry.scores for index, entry in entries.items()}

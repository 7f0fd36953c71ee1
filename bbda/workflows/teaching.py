"""Assembling a run's teachers: the black boxes, the class names, and what the user has given."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from bbda.errors import InputError
from bbda.files.class_files import read_class_descriptions, read_class_list
from bbda.files.tables import whole_number
from bbda.images.labels import NONE_OF_THESE
from bbda.labelling.names import Reading, are_identifiers, images_to_read
from bbda.labelling.teachers import Teacher, names_teacher, source_teachers
from bbda.models import siglip
from bbda.models.encoder import SMALL_CNN
from bbda.models.weights import WeightsUnavailable
from bbda.names import UNKNOWN, ClassIndex, some_of, suggestion
from bbda.predictions import UNLABELLED
from bbda.settings.adaptation import AdaptSettings
from bbda.sources import Answers, fusion
from bbda.training.world import json_tensor, json_value
from bbda.workflows.given import class_shares, matched_labels
from bbda.workflows.job import Job

logger = logging.getLogger(__name__)

_LEAST_CLASSES = 2


class Teachers:
    """The teachers of one run, for the images at `rows`.

    Attributes:
        answers: The black boxes' answers, over the user's classes.
        classes: Those that the teachers know. Labels may add others.
        labels: The class that the user gave some of `rows`, by position in `rows`.
        names_status: `used`, or why the class names do not teach.
        reading: SigLIP's view of the images, if it was asked.
    """

    def __init__(
        self,
        job: Job,
        settings: AdaptSettings,
        answers: Sequence[Answers],
        rows: np.ndarray,
        labels: Mapping[str, str],
        may_read_names: bool,
    ) -> None:
        """`labels` are by content hash."""
        self._job, self._settings, self._rows = job, settings, rows
        self._descriptions = read_class_descriptions(settings.classes)
        self._named = {
            position: labels[digest]
            for position, row in enumerate(rows.tolist() if labels else ())
            if (digest := job.images.digests[row]) in labels
        }
        own_classes = [source.unmapped_classes or source.classes for source in answers]
        self.classes = fusion.all_classes(own_classes) or sorted(read_class_list(settings.classes))
        self.labels = self._labels_over(self.classes)
        if not answers:  # the names can teach the classes that the labels add as well
            self.classes = sorted({*self.classes, *self.labels.values()} - {NONE_OF_THESE})
        self.names_status = self._names_status(may_read_names)
        self.reading = self._read() if self.names_status == "used" else None
        self.answers = [self._mapped(source, index) for index, source in enumerate(answers)]
        self._check()

    def with_opinions(self) -> list[Teacher]:
        teachers = source_teachers(
            self.answers, self.classes, self._rows, beside_names=self.reading is not None
        )
        if self.reading is not None:
            matches = self._matches(self.classes)
            if not teachers and matches.amax(dim=1).mean() <= 0:
                logger.warning(
                    "The class names fit these images no better than an empty caption does. "
                    "Describe the classes in a --classes table, or label some with `bbda label`."
                )
            teachers.append(
                names_teacher(
                    matches,
                    self.reading.image_count,
                    teachers,
                    finds_unknown=self._settings.finds_unknown,
                )
            )
        return teachers

    def shares(self) -> Tensor | None:
        """(K,) the classes' shares, if the user gave them."""
        return class_shares(self._settings, self.classes, self.labels.values())

    def _labels_over(self, classes: Sequence[str]) -> dict[int, str]:
        labels = matched_labels(self._named, classes)
        named = set(labels.values()) - {NONE_OF_THESE}
        added = sorted(named - set(classes)) if classes else []
        if added and all(map(whole_number, named)) and not any(map(whole_number, classes)):
            raise InputError(
                f"The labels are numbers ({some_of(added)}), but the classes are "
                f"{some_of(classes)}. Write each label as a class's name, or name the numbers "
                "with --classes."
            )
        for name in added:
            hint = suggestion(name, classes, cutoff=0.8)
            report = logger.warning if hint else logger.info
            report(f"The labels add the class {name!r}.{hint}")
        return labels

    def _names_status(self, may_read_names: bool) -> str:
        job = self._job
        if not (self._settings.names and may_read_names):
            return "off"
        if job.encoder is None or job.encoder.backbone == SMALL_CNN:
            return "not applicable"
        if are_identifiers(self.classes, self._descriptions):
            return "identifiers"
        status = "used"
        if job.world.is_leader:
            try:
                siglip.fetch()
            except WeightsUnavailable:
                status = "unavailable"
                logger.warning(
                    f"The class names cannot teach, since {siglip.NAME} could not be downloaded. "
                    "Going on without them, which is usually less accurate."
                )
        return json_value(job.world.broadcast({"status": json_tensor(status)})["status"])

    def _read(self) -> Reading:
        job, reader = self._job, siglip.image_encoder()
        reader.preprocessing = replace(reader.preprocessing, window=self._settings.levels)
        features = job.features[self._rows]
        seen = images_to_read(features)
        seen_features, _ = job.embed(reader, job.images.subset(self._rows[seen].tolist()))
        job.lap("reading by the class names")
        return Reading.extended(seen_features, seen, features)

    def _matches(self, classes: Sequence[str]) -> Tensor:
        assert self.reading is not None
        index = ClassIndex(classes)
        descriptions = {
            classes[position]: description
            for name, description in self._descriptions.items()
            for position in index.candidates(name)
        }
        return self.reading.matches(classes, descriptions, self._job.cache_dir)

    def _mapped(self, source: Answers, position: int) -> Answers:
        """The answers of a general API, whose labels are not the user's classes, translated."""
        if not (classes := source.unmapped_classes):
            return source
        from bbda.workflows.class_mapping import with_classes_mapped  # it imports scikit-learn

        job, by_names = self._job, None
        if self.reading is not None:
            by_names = np.zeros((len(job.images), len(classes)), np.float32)
            by_names[self._rows] = self._matches(classes).softmax(dim=1).numpy()
        given = np.full(len(job.images), UNLABELLED)
        index_of = {name: index for index, name in enumerate(classes)}
        for at, name in self.labels.items():
            given[self._rows[at]] = index_of.get(name, UNLABELLED)
        mapped, class_map = with_classes_mapped(source, job.features.numpy(), by_names, given)
        if job.folder is not None:
            name = "class_map.csv" if position == 0 else f"class_map_{position + 1}.csv"
            class_map.write(job.folder.added_file(name))
            logger.info(
                "Worked out which of your classes each label stands for. To change that, edit "
                f"{job.folder.folder / name} and pass it as --class-map."
            )
        return mapped

    def _check(self) -> None:
        if len({*self.classes, *self.labels.values()} - {NONE_OF_THESE}) < _LEAST_CLASSES:
            cause = "Every answer names the one class" if self.answers else "The only class is"
            raise InputError(
                f"{cause} {some_of(self.classes) or UNKNOWN}, so there is nothing to tell apart. "
                "Check any source with `bbda query`, or give the classes with --classes."
            )
        if not (self.answers or self.labels or self.reading):
            reasons = {
                "off": "--no-names turns that off",
                "not applicable": f"they cannot read embeddings, or work with {SMALL_CNN}",
                "identifiers": "they are not words. Describe the classes in a --classes table",
                "unavailable": f"{siglip.NAME} could not be downloaded",
            }
            raise InputError(
                "With no --source-api and no --labels the class names must teach alone, but "
                f"{reasons[self.names_status]}."
            )

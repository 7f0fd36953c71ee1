"""Every constant of the label model that was fitted to data, in one place.

`python -m benchmarks.constants` chooses them, and docs/methods.md explains the model.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Constants:
    edge_falloff: float = 6.48
    """How fast an edge of the neighbour graph weakens when it is longer than those around it."""
    neighbour_pull: float = 1.63
    """A neighbour's weight against the image's own, where neighbours always agree."""
    source_confidence: float = 0.49
    """Every source is tempered to this mean top probability, on a scale from chance to 1."""
    doubt: float = 0.5
    """The probability, spread over the classes, that is added to a vote so that it cannot veto."""
    consistency_gain: float = 2.32
    """A teacher's log weight rises by this much times its agreement among neighbours."""
    coherence_bonus: float = 0.69
    """The score for keeping the source's answer, if that class's images all lie together."""
    sweeping_margin: float = 1.25
    """The lead in score that it takes to move a large part of a folder out of one class."""

    names_weight: float = 0.55
    """The most that the class names count, against 1 for the sources together."""
    names_agreement: float = 0.35
    """The correlation with the sources' scores from which the names have their full weight."""
    names_match: float = 3.58
    """The same for the logit by which the best name beats a caption that says nothing."""
    lone_names: float = 0.25
    """The factor on the names' logits in a folder of few classes, where one wrong name is dear."""
    label_map_weight: float = 0.5
    """The factor on a source whose labels the names mapped to classes: it partly repeats them."""

    centroid_weight: float = 15.58
    """The score that an image gets for a cosine of 1 to a class's centroid."""
    many_classes: float = 4.85
    """The effective number of classes at which the centroids have half their weight."""
    many_images: float = 7.5
    """The same for the number of images a class."""
    visible_classes: float = 0.16
    """The same for the agreement of neighbours beyond chance."""
    even_spread: float = 0.23
    """The effective share of the classes at which uneven answers are half put down to bias."""
    confirmed_odds: float = 3.5
    """Confirmed answers for each overruled one, at which an image's own answer has weight 1."""

    label_falloff: float = 2.0
    """γ of the kernel exp(γ (cosine - 1)), which spreads a given label to similar images."""
    label_noise: float = 0.15
    """The variance of a label around that of the images like it."""
    label_firmness: float = 3.0
    """The precision of the prior on the teachers' weights. The images that are asked about are the
    hardest, so a few labels would otherwise discredit a good teacher."""
    label_reach: float = 0.5
    """The variance of a correction where the teachers are sure, against 1 where they are not."""
    label_sharpness: float = 1.5
    """The power on the regression's probabilities, until enough labels have calibrated it."""

    sharpness: tuple[float, ...] = (-0.05, -0.29, 0.67, 0.12, 0.05, -0.83)
    """Weights of the clues in `confidence.sharpness_clues`. They change no label."""
    unknown: tuple[float, ...] = (-6.11, -3.04, -1.8, -2.46, -2.98, -2.5, -1.01, -0.34)
    """Weights of the clues in `unknowns.unknown_clues`."""


CONSTANTS = Constants()

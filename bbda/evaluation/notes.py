"""The sentences that say what an evaluation's figures do and do not show."""

from bbda.evaluation.classifiers import Classifiers
from bbda.evaluation.draws import Draw
from bbda.evaluation.results import Evaluation
from bbda.evaluation.review_plan import MAX_REVIEW
from bbda.images.labels import Truth


def scope_notes(
    evaluation: Evaluation, classifiers: Classifiers, truth: Truth, draw: Draw
) -> list[str]:
    """Which images the figures are about."""
    notes, others = [], evaluation.images - evaluation.taught
    if classifiers.is_training_set:
        notes.append("The model was trained on these images, so expect less on others (--data).")
    if evaluation.adapted and draw is Draw.UNSTATED:
        notes.append(
            f"The scores cover only the {evaluation.labelled:,} labelled images of {others:,}, "
            "which need not be typical of the rest. If you drew them at random, pass "
            "--assume-random; otherwise use `bbda review`."
        )
    elif evaluation.adapted and evaluation.labelled < others:
        notes.append(
            f"The scores are estimates for {others:,} images, from {evaluation.labelled:,} labels."
        )
    if evaluation.new_images_accuracy is not None:
        notes.append(
            "A model does best on the images that it was adapted to. The figure for new images "
            "comes from copies of it that were each trained without a part of these."
        )
    elif evaluation.adapted and classifiers.has_adapted_images and not classifiers.is_training_set:
        notes.append(
            "These figures, and any threshold, hold for the images that the model was adapted to. "
            "It may do worse on new ones: label some, and score them with --data."
        )
    if taught := evaluation.taught:
        unused = f", {evaluation.left_out:,} of them labelled here" if evaluation.left_out else ""
        notes.append(f"The figures leave out the images that taught the model: {taught:,}{unused}.")
    blank = int((truth.listed & ~truth.labelled).sum())
    if evaluation.coverage == "review" and blank:
        notes.append(f"The review's {blank:,} unanswered image(s) are taken to be like the rest.")
    if evaluation.source and classifiers.source.unknown_threshold is not None:
        notes.append(
            "The source cannot say unknown, so its answer counts as unknown where it is very "
            "unsure: where its entropy is above half the greatest possible (the SO++ rule)."
        )
    return notes


def verdict_notes(evaluation: Evaluation, classifiers: Classifiers) -> list[str]:
    if (gain := evaluation.gain) is None:
        return ["To score a source on these images too, give eval the option --source-api."]
    notes, tally, others = [], gain.tally, evaluation.images - evaluation.taught
    baseline = "source" if classifiers.earlier is None else "earlier run"
    if tally.images < others:
        notes.append(
            f"The {baseline} answered {tally.images:,} of the {others:,} images. "
            "The verdict is about those alone."
        )
    if evaluation.adapted is None:
        notes.append(
            f"The labels cover {tally.labelled:,} of the {tally.disagreements:,} images on which "
            f"the models disagree: this run is right on {tally.wins:,}, the {baseline} on "
            f"{tally.losses:,}. Such images do not show either model's overall accuracy, which a "
            "new `bbda review` would."
        )
    if gain.estimate is None:
        advice = " If you drew them at random, pass --assume-random."
        notes.append(
            "These labels say nothing of the other disagreements, so the gain's interval allows "
            f"for any outcome on those {tally.disagreements - tally.labelled:,}."
            + (advice if evaluation.adapted is None else "")
        )
    is_open = gain.verdict == "undecided" and tally.labelled < tally.disagreements
    if is_open and evaluation.coverage == "review" and evaluation.adapted:
        longer = min(2 * evaluation.labelled, MAX_REVIEW)
        notes.append(f"More answers narrow the intervals: `bbda review --count {longer}`.")
    return notes

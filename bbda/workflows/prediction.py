"""`bbda.predict` and `bbda.embed`: one pass of a network over a folder, with no black box."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from bbda.errors import InputError
from bbda.files.storage import default_cache_dir, refuse_overwrite, user_path
from bbda.images import ImageSet
from bbda.images.gathering import gather
from bbda.images.in_memory import Images
from bbda.models import embedding
from bbda.models.devices import resolve_device
from bbda.models.embeddings_file import write_embeddings
from bbda.models.encoder import create_encoder
from bbda.models.inputs import drop_failures, report_skipped
from bbda.models.model import Model
from bbda.predictions import Predictions
from bbda.runs import Run
from bbda.settings.training import EncoderSettings
from bbda.shipping.links import check_destination, write_class_folders
from bbda.shipping.loading import load
from bbda.workflows.failures import explaining_failures


@explaining_failures("fewer images or another --device")
def predict(
    run: Model | Run | str | Path,
    images: Images,
    out: str | Path | None = None,
    *,
    links: str | Path | None = None,
    unknown_threshold: float | None = None,
    device: str = "auto",
    cache_dir: str | Path | None = None,
    force: bool = False,
) -> Predictions:
    """Label images with a run's model.

    Args:
        images: A folder, a file of embeddings, an image or a collection of images, as for
            `Model.predict`.
        out: A CSV file to write, in the form of predictions.csv.
        links: A folder to fill with one subfolder of links for each label.
    """
    if out is not None:
        refuse_overwrite(user_path(out), force)
    if links is not None:
        check_destination(images, user_path(links))
    model = run if isinstance(run, Model) else load(run, device)
    predictions = model.predict(images, unknown_threshold=unknown_threshold, cache_dir=cache_dir)
    if out is not None:
        predictions.write_csv(user_path(out))
    if links is not None:
        write_class_folders(predictions, images, user_path(links))
    return predictions


@explaining_failures("a smaller --image-size or --backbone")
def embed(images: Images, out: str | Path, **options: Any) -> ImageSet:
    """Write a folder's features as a .npz file, which `adapt` and `predict` take in its place.

    `options` are the fields of `EncoderSettings`.
    """
    settings, out = EncoderSettings.from_options(options), user_path(out)
    if out.suffix != ".npz":
        raise InputError(f"The name of the embeddings file must end in .npz: {out}.")
    refuse_overwrite(out, settings.force)
    device, cache_dir = resolve_device(settings.device), settings.cache_dir or default_cache_dir()
    found = gather(images, cache_dir)
    encoder = create_encoder(settings.backbone, settings.weights, settings.image_size)
    encoder.preprocessing = replace(encoder.preprocessing, window=settings.levels)
    if not encoder.is_pretrained:
        raise InputError(f"{settings.backbone} has no pretrained weights to embed with.")
    found, features = drop_failures(found, *embedding.embed(encoder, found, device, cache_dir))
    report_skipped(found.skipped)
    write_embeddings(out, found.paths, features.numpy()[found.rows], encoder)
    return found

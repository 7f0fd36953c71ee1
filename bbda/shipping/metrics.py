"""What the server counts, in the form that Prometheus reads."""

from aiohttp import web
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info
from prometheus_client.exposition import choose_encoder

from bbda.predictions import Predictions

_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_CONFIDENCES = (0.2, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


class ServerMetrics:
    """One server's metrics. Each server has a registry, so that several can share a process."""

    def __init__(self, model_version: str) -> None:
        self._registry = registry = CollectorRegistry()
        Info("bbda_model", "The model served.", registry=registry).info({"version": model_version})
        self.open_requests = Gauge("bbda_open_requests", "Requests in progress.", registry=registry)
        self.batch_sizes = Histogram(
            "bbda_batch_size", "Images scored at once.", buckets=_BATCH_SIZES, registry=registry
        )
        self._requests = Counter(
            "bbda_requests", "Requests for predictions.", ["status"], registry=registry
        )
        self._seconds = Histogram(
            "bbda_request_duration_seconds", "From the headers to the reply.", registry=registry
        )
        self._predictions = Counter(
            "bbda_predictions", "Images labelled.", ["label"], registry=registry
        )
        self._accepted = Counter(
            "bbda_accepted_predictions", "Predictions marked as accepted.", registry=registry
        )
        self._confidences = Histogram(
            "bbda_confidence", "Each label's confidence.", buckets=_CONFIDENCES, registry=registry
        )

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        self._seconds.observe(seconds)

    def count_predictions(self, predictions: Predictions) -> None:
        for label, confidence in zip(predictions.labels, predictions.confidence, strict=True):
            self._predictions.labels(label).inc()
            self._confidences.observe(float(confidence))
        if (accepted := predictions.accepted) is not None:
            self._accepted.inc(int(accepted.sum()))

    async def reply(self, request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": content_type})

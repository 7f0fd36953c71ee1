"""Runs in KServe's environment: `python kserve_models.py PORT`. Scores are colour shares."""

import asyncio
import base64
import io
import sys

import kserve
import numpy as np
from kserve.protocol.rest.server import RESTServer
from PIL import Image


class ColourModel(kserve.Model):
    def __init__(self, name):
        super().__init__(name)
        self.ready = True

    def predict(self, payload, headers=None):
        is_v1 = isinstance(payload, dict)
        if self.name == "encoded":
            texts = [i["b64"] for i in payload["instances"]] if is_v1 else payload.inputs[0].data
            files = [io.BytesIO(base64.b64decode(text)) for text in texts]
            means = np.array([np.asarray(Image.open(file)).mean(axis=(0, 1)) for file in files])
        else:
            batch = np.array(payload["instances"]) if is_v1 else payload.inputs[0].as_numpy()
            means = (batch * 0.25 + 0.5).mean(axis=(2, 3))
        shares = means / means.sum(axis=1, keepdims=True)
        if is_v1:
            return {"predictions": shares.tolist()}
        output = kserve.InferOutput("scores", list(shares.shape), "FP32", shares.ravel().tolist())
        return kserve.InferResponse("1", self.name, [output])


async def main():
    # ModelServer.start would listen on every interface.
    models = kserve.ModelServer(enable_grpc=False)
    for name in ("encoded", "tensor"):
        models.register_model(ColourModel(name))
    server = RESTServer(
        "kserve.model_server:app", models.dataplane, models.model_repository_extension, port
    )
    server.config.host = "127.0.0.1"
    await server.start()


port = int(sys.argv.pop())
asyncio.run(main())

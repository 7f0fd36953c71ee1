"""Runs inside Triton. The logits are those of each channel's share of the brightness."""

import io

import numpy as np
import triton_python_backend_utils as triton
from PIL import Image


class TritonPythonModel:
    def execute(self, requests):
        return [self.respond(request.inputs()[0].as_numpy()) for request in requests]

    def respond(self, batch):
        if batch.dtype == object:
            images = [np.asarray(Image.open(io.BytesIO(file))) for file in batch.ravel()]
            if any(image.shape[0] == 13 for image in images):
                raise ValueError("this model cannot take 13 rows")
            means = np.array([image.mean(axis=(0, 1)) for image in images])
        else:
            means = (batch * 0.25 + 0.5).mean(axis=(2, 3))
        logits = (np.log(means) - 7).astype(np.float32)
        return triton.InferenceResponse([triton.Tensor("scores", logits)])

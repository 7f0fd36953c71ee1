"""The programs that use a shipped model: an HTTP client, and OpenCV."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import cv2
import onnx
import onnxruntime
import pytest

_NOT_IN_OPENCV_4 = {"Range", "Shape", "GatherND"}


def call(url, body=None, **headers):
    """The status and the JSON reply."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    try:
        with urlopen(Request(url, data, headers)) as reply:
            return reply.status, json.load(reply)
    except HTTPError as error:
        return error.code, json.load(error)


def assert_opencv_agrees(file, pixels):
    """With ONNX Runtime, on each image of `pixels`."""
    assert not _NOT_IN_OPENCV_4 & {node.op_type for node in onnx.load(file).graph.node}
    session, network = onnxruntime.InferenceSession(file), cv2.dnn.readNetFromONNX(str(file))
    for image in pixels[:, None]:
        network.setInput(image, "pixels")
        found = network.forward(["scores", "unknown_score"])
        for output, expected in zip(found, session.run(None, {"pixels": image}), strict=True):
            assert output.ravel() == pytest.approx(expected.ravel(), abs=1e-3)

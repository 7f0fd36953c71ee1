"""Putting a model to use: the prediction server, ONNX export and class folders."""

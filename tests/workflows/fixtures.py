"""Fixtures of the tests that use bbda as a whole, each in an empty folder with an empty cache."""

from contextlib import ExitStack

import pytest

from tests.models.conftest import decoded as decoded
from tests.sources.fakes import serving
from tests.workflows import scenes


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BBDA_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """Eight images of each class, in class folders."""
    return scenes.write_scenes(tmp_path_factory.mktemp("closed") / "target")


@pytest.fixture(scope="session")
def open_target(tmp_path_factory):
    """`target`, and eight images of no class."""
    classes = (*scenes.CLASSES, scenes.PRIVATE)
    return scenes.write_scenes(tmp_path_factory.mktemp("open") / "target", classes=classes)


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    return scenes.write_weights(tmp_path_factory.mktemp("weights") / "cnn.safetensors")


@pytest.fixture(scope="session")
def backbone(weights):
    """The options of a tiny pretrained backbone."""
    return (*scenes.SMALL_CNN, "--weights", weights)


@pytest.fixture
def serve():
    """Start a loopback black box that lives until the test ends."""
    with ExitStack() as stack:
        yield lambda handle=scenes.answer: stack.enter_context(serving(handle))


@pytest.fixture
def server(serve):
    return serve()


@pytest.fixture
def adapt(cli, server, target, backbone):
    """`bbda adapt --json` on `target` and `server`, into `run`. Later options replace earlier."""

    def invoke(method, *options, source=server.url, images=target, model=backbone):
        where = ("--source-api", source, "--target-dir", images, "--out", "run")
        return cli("adapt", method, *where, *model, "--epochs", 40, "--json", *options)

    return invoke

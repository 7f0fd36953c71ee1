from contextlib import ExitStack

import pytest

from tests.sources.fakes import hugging_face, make_images, serving


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache for each test, and nothing that could reach a real account."""
    monkeypatch.setenv("BBDA_CACHE_DIR", str(tmp_path / "cache"))
    for name in ("HF_TOKEN", "OPENAI_API_KEY", "ROBOFLOW_API_KEY", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "dummy-access-key",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_SESSION_TOKEN": "dummy-session-token",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": str(tmp_path / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "none"),
    }.items():
        monkeypatch.setenv(name, value)
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return make_images(tmp_path_factory.mktemp("images"), 24)


@pytest.fixture
def serve():
    """Start a loopback server that lives until the test ends."""
    with ExitStack() as stack:
        yield lambda handle=hugging_face: stack.enter_context(serving(handle))

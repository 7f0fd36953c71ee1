import os

import pytest


@pytest.fixture(scope="session", autouse=True)
def private_user_folders(tmp_path_factory):
    """Keep tests away from the user's own cache, state and BBDA_* settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("BBDA_")]:
            if name != "BBDA_CUDA":
                patch.delenv(name)
        patch.setenv("BBDA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield

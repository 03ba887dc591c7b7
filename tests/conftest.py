import gc
import os
from pathlib import Path

import jax
import pytest

# Tracing leaves millions of lasting objects, which full collections would only rescan.
gc.set_threshold(100_000, 50, 100)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    marker = item.get_closest_marker("slow")
    if marker and not item.config.getoption("--slow"):
        case_id = item.callspec.id if hasattr(item, "callspec") else None
        if case_id not in marker.kwargs.get("except_for", ()):
            pytest.skip("needs --slow")


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """Keeps the command line's compilation cache out of the user's home."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def data():
    """Other people's files, which are not part of the repository."""
    if not os.environ.get("JAXRL_TEST_DATA"):
        pytest.skip("JAXRL_TEST_DATA is not set")
    return Path(os.environ["JAXRL_TEST_DATA"])


@pytest.fixture
def tracks(data):
    return data / "tracks"


@pytest.fixture
def compilations():
    """A list that grows by one with each compilation."""
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True)
def force_accelerator(monkeypatch):
    """With JAXRL_TEST_ACCELERATOR set, even the smallest work goes to the accelerator."""
    if os.environ.get("JAXRL_TEST_ACCELERATOR"):
        monkeypatch.setattr("jaxrl.backend.tuning.MIN_ACCELERATOR_BYTES", 0)
        monkeypatch.setattr("jaxrl.backend.tuning.MIN_SAVED_SECONDS", -float("inf"))

import gc
import logging
import os
import shutil
import signal
import threading
import uuid

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    AWS_EC2_METADATA_DISABLED="true",
    TOKENIZERS_PARALLELISM="false",
)
os.environ.pop("BATON_STORE", None)
if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that wait by spinning would take the other process's core.
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

from pipeline.store import Store
from tests.support.forked_driver import ForkedDriver
from tests.support.small import run_here, small_recipe, write_small_data

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Only a power cut shows whether a file was flushed, and a small run flushes 200. A real command still does.
os.fsync = lambda descriptor: None


@pytest.fixture(scope="module", autouse=True)
def _frozen_imports():
    """Garbage is collected after each stage. As in a worker, exempt what the imports made, or that takes long."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["BATON_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_small_data(folder)
    return folder


@pytest.fixture(scope="session")
def tokenized(data, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("tokenized"))
    run_here(small_recipe(data).until("tokenize"), store)
    return store


@pytest.fixture(scope="session")
def trained(data, tokenized, tmp_path_factory):
    """The small recipe, run on the plain torch engine. Tests must not write to it."""
    store = Store(tmp_path_factory.mktemp("trained"))
    shutil.copytree(tokenized.root, store.root, dirs_exist_ok=True)
    run_here(small_recipe(data), store)
    return store


@pytest.fixture
def fresh(tokenized, tmp_path_factory):
    """Makes stores that have the small corpus and nothing else."""
    return lambda: Store(shutil.copytree(tokenized.root, tmp_path_factory.mktemp("store"), dirs_exist_ok=True))


@pytest.fixture
def store(trained, tmp_path):
    """A copy of `trained`, to do anything to."""
    return Store(shutil.copytree(trained.root, tmp_path / "store"))


@pytest.fixture
def forked_driver(monkeypatch):
    """Commands that run in this process train on forked ranks, and start no Ray."""
    monkeypatch.setattr("jobs.run.supervisor.DriverProcess", ForkedDriver)


@pytest.fixture(scope="session")
def s3():
    """The environment that leads to a real S3 server on loopback."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # moto's own server takes longer to find out which service a request is for than to answer it.
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.port}"
    yield {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": "a-key", "AWS_SECRET_ACCESS_KEY": "a-secret-key"}
    server.shutdown()


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """An empty store there. It has a bucket to itself, since moto goes through all of a bucket's keys to list some."""
    import boto3

    for name, value in (s3 | {"BATON_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    name = uuid.uuid4().hex
    boto3.client("s3", region_name="us-east-1", endpoint_url=s3["AWS_ENDPOINT_URL"]).create_bucket(Bucket=name)
    return Store.at(f"s3://{name}/store")

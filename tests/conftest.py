import gc
import logging
import os
import shutil
import signal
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
    """The environment that leads to a real S3 server on loopback, which has a bucket called `bucket`."""
    import boto3
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    url, keys = f"http://127.0.0.1:{server.get_host_and_port()[1]}", ("a-key", "a-secret-key")
    boto3.Session(*keys, region_name="us-east-1").client("s3", endpoint_url=url).create_bucket(Bucket="bucket")
    yield {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": keys[0], "AWS_SECRET_ACCESS_KEY": keys[1]}
    server.stop()


@pytest.fixture
def bucket(s3, tmp_path, monkeypatch):
    """An empty store there."""
    for name, value in (s3 | {"BATON_CACHE": str(tmp_path / "cache")}).items():
        monkeypatch.setenv(name, value)
    return Store.at(f"s3://bucket/{uuid.uuid4().hex}")

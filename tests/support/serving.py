"""A real server on loopback, and the official client."""

import threading
from contextlib import contextmanager

import openai
import uvicorn

from baton.serve.app import model_app
from baton.serve.server import Server
from pipeline.models.frozen import FrozenModel
from pipeline.models.spec import ModelSpec


@contextmanager
def serving(folder, product="chat", key=None, max_batch=8, max_queue=32, max_bytes=10_000):
    spec = ModelSpec(folder, product)
    app = model_app(FrozenModel(spec), ["m"], max_batch, max_queue)
    with Server.open("127.0.0.1", 0, key, max_bytes) as bound:
        server = uvicorn.Server(bound.config(app))
        server.config.timeout_graceful_shutdown = 1
        (thread := threading.Thread(target=server.run, args=([bound.listener],), daemon=True)).start()
        try:
            with client_of(f"{bound.url}/v1", key) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def client_of(url, key=None):
    direct = openai.DefaultHttpxClient(trust_env=False)  # Through no proxy.
    return openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=60, http_client=direct)

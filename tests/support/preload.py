"""Imported once by the server that test ranks are forked from."""

import gc
import os

os.environ["DS_ACCELERATOR"] = "cpu"

import transformers.models.qwen3.modeling_qwen3  # noqa: F401

import pipeline.training.zero  # noqa: F401
import tests.support.small  # noqa: F401

gc.freeze()

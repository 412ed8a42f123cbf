"""Real ranks without Ray. They are forked from a server that has done the imports, so they start at once."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import wait

import torch

from jobs.run.launcher import Role, WorkerDied, WorkersFailed
from jobs.run.placement import Node, Placement
from jobs.run.ranks import Rank, join_process_group
from tests.support.small import InlinePool

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
_PATIENCE_SECONDS = 180


class ForkedLauncher:
    """A launcher with one node, whose CPUs a test may change. `environment` is added to each worker's."""

    def __init__(self, cpus=2, environment=()):
        self.cpus = cpus
        self.environment = dict(environment)
        self.launches = 0

    def launch(self, roles):
        self.launches += 1
        processes, pipes = [], {name: [] for name in roles}
        with tempfile.TemporaryDirectory() as folder:
            try:
                for name, role in roles.items():
                    size, on_gpu = role.placement.workers, role.placement.gpu
                    context = multiprocessing.get_context("spawn") if on_gpu else _CONTEXT
                    for index in range(size):
                        gpu = index if on_gpu else None
                        rank = Rank(index, size, index, gpu, role.placement.cpus, "127.0.0.1", f"{folder}/{name}")
                        pipe, workers_end = context.Pipe()
                        process = context.Process(target=_work, args=(role.main, rank, self.environment, workers_end))
                        process.start()
                        workers_end.close()
                        processes.append(process)
                        pipes[name].append(pipe)
                results = _results([pipe for name in roles for pipe in pipes[name]])
                return {name: [results[pipe] for pipe in pipes[name]] for name in roles}
            finally:
                for process in processes:
                    process.kill()
                for process in processes:
                    process.join()

    def task_pool(self, job):
        return InlinePool(self.cpus)

    def nodes(self):
        return [Node(self.cpus, gpus=0)]

    def checked_nodes(self, job):
        return self.nodes()

    def check_capacity(self, stages):
        """Any number of CPUs may come."""

    @contextmanager
    def requesting(self, groups):
        yield _MoreCpus(self, self.cpus)


class _MoreCpus:
    """A request that is granted once the test has added a CPU."""

    def __init__(self, launcher, cpus):
        self._launcher, self._cpus = launcher, cpus

    def granted(self, groups, seconds):
        time.sleep(0.05)
        return self._launcher.cpus > self._cpus


def _work(main, rank, environment, pipe):
    os.environ.update(environment)
    torch.manual_seed(rank.index)  # Real workers do not share a generator's state, as forked ones would.
    try:
        pipe.send_bytes(pickle.dumps((True, main(rank))))
    except Exception as error:
        error.add_note(traceback.format_exc())
        pipe.send_bytes(pickle.dumps((False, error)))
    pipe.recv()  # Stay, so that no other rank sees a broken connection. The launcher kills them all.


def _results(pipes):
    results = {}
    while len(results) < len(pipes):
        ready = wait([pipe for pipe in pipes if pipe not in results], _PATIENCE_SECONDS)
        assert ready, "the ranks hang"
        try:
            succeeded, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
        except EOFError:
            raise WorkersFailed([WorkerDied()]) from None
        if not succeeded:
            raise WorkersFailed([results[ready[0]]])
    return results


def _in_process_group(function, arguments, rank):
    return function(join_process_group(rank, _PATIENCE_SECONDS), *arguments)


def on_ranks(size, function, *arguments, device="cpu"):
    """`function(pg, *arguments)` on each of `size` ranks. Returns their results, or raises the first error."""
    role = Role(
        Placement(size, device == "cuda", 1, _PATIENCE_SECONDS), partial(_in_process_group, function, arguments)
    )
    try:
        return ForkedLauncher().launch({"ranks": role})["ranks"]
    except WorkersFailed as failure:
        raise failure.causes[0] from None

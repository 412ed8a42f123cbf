"""Real ranks without Ray. They are forked from a server that has done the imports, so they start at once."""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from pipeline.core.distributed import ProcessGroup

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.support.preload"])
_PATIENCE_SECONDS = 180


class RankDied(Exception):
    pass


def _rank(rank, size, device, rendezvous, pipe, function, arguments):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(rank)  # Real workers do not share a generator's state, as forked ones would.
    if device == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.FileStore(rendezvous, size), rank=rank, world_size=size)
    try:
        pg = ProcessGroup(rank, size, torch.device(device, rank) if device == "cuda" else torch.device("cpu"))
        pipe.send_bytes(pickle.dumps((True, function(pg, *arguments))))
    except Exception as error:
        error.add_note(traceback.format_exc())
        pipe.send_bytes(pickle.dumps((False, error)))
    pipe.recv()  # Stay, so that no other rank sees a broken connection. The test kills them all.


def on_ranks(size, function, *arguments, device="cpu"):
    """`function(world, *arguments)` on each of `size` ranks. Returns their results, or raises the first error."""
    context = multiprocessing.get_context("spawn") if device == "cuda" else _CONTEXT
    with tempfile.TemporaryDirectory() as folder:
        pipes, processes, results = [], [], {}
        try:
            for rank in range(size):
                ours, theirs = context.Pipe()
                plan = (rank, size, device, f"{folder}/rendezvous", theirs, function, arguments)
                processes.append(context.Process(target=_rank, args=plan))
                processes[-1].start()
                theirs.close()
                pipes.append(ours)
            while len(results) < size:
                ready = wait([pipe for pipe in pipes if pipe not in results], _PATIENCE_SECONDS)
                assert ready, "the ranks hang"
                try:
                    succeeded, results[ready[0]] = pickle.loads(ready[0].recv_bytes())
                except EOFError:
                    raise RankDied from None
                if not succeeded:
                    raise results[ready[0]]
            return [results[pipe] for pipe in pipes]
        finally:
            for process in processes:
                process.kill()
            for process in processes:
                process.join()

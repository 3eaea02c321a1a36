"""The program that times the GEMMs at a first start. Its argument is the file descriptor of its connection."""

import logging
import os
import sys
import threading
from multiprocessing.connection import Connection

import torch

from oneread.errors import describe_briefly

from . import select_platform
from .first_start import Job
from .gemms import Gemms
from .tuning import GemmTuner, compile_for


def main(connection: Connection) -> None:
    job: Job = connection.recv()
    threading.Thread(target=_exit_with_parent, args=(connection,), daemon=True).start()
    logging.disable(logging.WARNING)  # The parent has logged the same messages.
    try:
        _run(job, connection)
    except Exception as error:
        connection.send(describe_briefly(error))


def _run(job: Job, connection: Connection) -> None:
    if job.torch_device.type == "cuda":
        torch.cuda.set_device(job.torch_device)
    platform = select_platform(*job.platform)
    gemms = platform.kernels.linear
    assert isinstance(gemms, Gemms)
    tuners = {shape: GemmTuner(platform, gemms.candidates_for(shape), shape, connection.send) for shape, _ in job.steps}
    for shape, row_counts in job.steps:
        compile_for([tuners[shape]], row_counts)
        tuners[shape].measure(row_counts)
        connection.send(tuners[shape].times)


def _exit_with_parent(connection: Connection) -> None:
    """The parent sends nothing more, so the connection becomes readable only when the parent has gone."""
    connection.poll(None)
    os._exit(0)


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))

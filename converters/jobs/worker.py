"""A worker process, and what it says to its parent.

It gets the `Work`, and then one list of tasks at a time. It sends `READY` once, a tuple for each step of progress,
a list of outcomes for each list of tasks, and an exception if it fails.
"""

import contextlib
import gc
import os
import pickle
import queue
import sys
import threading
import traceback
from multiprocessing.connection import Connection

import cloudpickle
import pyarrow as pa

from converters.jobs.work import Calls, Work

READY = "ready"


def serve(descriptor: int) -> None:
    """The connection closes when the parent dies, however that happens, and the worker ends at once."""
    connection, inbox = Connection(descriptor), queue.SimpleQueue[bytes]()
    gc.freeze()  # the imports ran without the collector, and what they made never becomes garbage
    gc.enable()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(connection.recv_bytes())
        os._exit(1)

    def send(message: object) -> None:
        with contextlib.suppress(OSError):
            connection.send_bytes(cloudpickle.dumps(message))

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    _spare_pandas()
    try:
        work: Work | Calls = pickle.loads(inbox.get())
        work.prepare()
        send(READY)
        while True:
            send(work.run(pickle.loads(inbox.get()), lambda *step: send(step)))
    except Exception as error:
        error.add_note("In a worker:\n" + "".join(traceback.format_exception(error)))
        send(error)
        listener.join()  # were it to end now, the parent might fail to send a task before it read the cause


def _spare_pandas() -> None:
    """pyarrow imports pandas at its first array, only to see whether it was given a Series: a third of a worker's
    start. Once it has looked in vain, it looks again only where it needs pandas.
    """

    class Absent:
        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, Absent)
    pa.array([0])
    sys.meta_path.remove(Absent)

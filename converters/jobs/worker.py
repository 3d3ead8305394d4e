"""A worker process, and what it says to its parent.

It gets its share of the cores and the `Work`, and then tasks. It sends `READY` once, a tuple for each step of
progress, `DONE` when a task is converted, the task's `Outcome` when that is saved, and an exception if it fails.
"""

import contextlib
import os
import pickle
import queue
import threading
import traceback
from concurrent.futures import Future
from multiprocessing.connection import Connection

import cloudpickle

from converters.jobs.interpreter import rare_collections, reuse_buffers, spare_pandas
from converters.jobs.saver import Saver
from converters.jobs.work import Outcome, Work

READY, DONE = "ready", "done"


@rare_collections()
def serve(descriptor: int) -> None:
    """The connection closes when the parent dies, however that happens, and the worker ends at once."""
    connection, inbox, sending = Connection(descriptor), queue.SimpleQueue[bytes](), threading.Lock()

    def listen() -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                inbox.put(connection.recv_bytes())
        os._exit(1)

    def send(message: object) -> None:
        if isinstance(message, BaseException):
            message.add_note("In a worker:\n" + "".join(traceback.format_exception(message)))
        with sending, contextlib.suppress(OSError):
            connection.send_bytes(cloudpickle.dumps(message))

    def saved(outcome: Future[Outcome]) -> None:
        send(outcome.exception() or outcome.result())

    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    reuse_buffers()
    spare_pandas()
    try:
        os.environ.update(pickle.loads(inbox.get()))
        work: Work = pickle.loads(inbox.get())
        work.recipe.texts  # noqa: B018  (loaded before the worker says that it is ready)
        send(READY)
        with Saver() as saver:
            while True:
                outcome = work.run(pickle.loads(inbox.get()), lambda *step: send(step), saver)
                send(DONE)
                outcome.add_done_callback(saved)
    except Exception as error:
        send(error)
        listener.join()  # were it to end now, the parent might fail to send a task before it read the cause

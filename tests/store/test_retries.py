"""A server that fails for a while is waited for, with fewer requests and few lines in the log."""

import itertools
import signal
import threading

import pytest

from jaxdata import ConfigError, DataError
from jaxdata.store.io import retries, transfers
from jaxdata.store.io.location import Location
from tests.servers import Gcs, file_answer, serving

DATA = bytes(range(200))


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_FIRST_PAUSE", 0.001)
    monkeypatch.setattr(retries, "_LONGEST_PAUSE", 0.002)
    transfers._shared_loop().server.cache_clear()  # a port may have served an earlier test


def test_throttling_is_outlasted_with_fewer_requests_in_flight_and_one_line_in_the_log(caplog, monkeypatch):
    monkeypatch.setattr(retries, "_LONG_WAIT", 1000)
    numbers, in_flight = itertools.count(), []

    def answer(request):
        number = next(numbers)
        in_flight.append(transfers._shared_loop().server(server.url)._in_flight)
        return (429, {}, b"<Error><Code>SlowDown</Code></Error>") if number < 250 else file_answer(request, DATA)

    token = retries.counted_traffic.set(traffic := retries.Traffic())
    with serving(answer) as server:
        assert b"".join(Location(server.url).read_ranges([("a", n, n + 1) for n in range(200)])) == DATA
    retries.counted_traffic.reset(token)
    assert max(in_flight[:96]) > 48 and max(in_flight[200:250]) == 4 and max(in_flight[300:]) > 20
    assert (traffic.requests, traffic.retries, len(traffic.latencies)) == (450, 250, 200)
    [line] = caplog.messages
    assert server.url in line and "429 (SlowDown)" in line and "600 s" in line


@pytest.mark.parametrize("fault", [503, 429, 408, "cut"])
def test_one_request_is_retried_any_number_of_times(fault):
    numbers = itertools.count()

    def answer(request):
        if next(numbers) >= 15:
            return file_answer(request, DATA)
        return (200, {"Content-Length": 200}, DATA[:50]) if fault == "cut" else (fault, {}, b"")

    with serving(answer) as server:
        assert Location(server.url).read("a") == DATA


def test_writes_and_listings_are_retried_too(monkeypatch):
    bucket, numbers = Gcs(), itertools.count()
    with serving(lambda request: bucket(request) if next(numbers) % 3 == 2 else (503, {}, b"")) as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        Location("gs://bucket").write("a", DATA)
        assert Location("gs://bucket").sizes_below() == {"a": 200}


def test_only_a_server_that_has_answered_is_waited_for_long(monkeypatch):
    monkeypatch.setattr(retries, "_UNKNOWN_SERVER_SECONDS", 0)
    with serving(lambda request: file_answer(request, DATA)) as server:
        Location(server.url).read("a")
    monkeypatch.setenv("JAXDATA_RETRY_SECONDS", "0.2")
    token = retries.counted_traffic.set(traffic := retries.Traffic())
    with pytest.raises(DataError, match="It was tried for"):
        Location(server.url).read("a")
    before = traffic.requests
    transfers._shared_loop().server.cache_clear()
    with pytest.raises(DataError, match="It was tried for"):
        Location(server.url).read("a")
    retries.counted_traffic.reset(token)
    assert before > 1 and traffic.requests == before + 1


def test_ctrl_c_ends_the_wait():
    numbers = itertools.count()

    def answer(request):
        if next(numbers) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 503, {}, b""

    with serving(answer) as server, pytest.raises(KeyboardInterrupt):
        Location(server.url).read("a")


def test_a_limit_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv("JAXDATA_RETRY_SECONDS", "10min")
    with serving(lambda request: (503, {}, b"")) as server, pytest.raises(ConfigError, match="10min"):
        Location(server.url).read("a")

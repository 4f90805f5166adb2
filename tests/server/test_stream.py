"""Messages arrive whole and in order, however large they are and however slowly the other side reads."""

import random
import select
import signal
import socket
import threading
from contextlib import suppress

import pytest

import kvplug
from kvplug.client.connections.connecting import connect
from kvplug.core import calls
from kvplug.core.faults import Faults
from kvplug.server.address import Address
from kvplug.server.framing import MessageBuffer, framed
from kvplug.server.stream import Stream
from kvplug.testing import wait_until


@pytest.fixture
def ends():
    server, client = socket.socketpair()
    with server, client, select.epoll() as poller:
        client.setblocking(False)
        yield Stream(server, poller, set()), poller, client


def test_a_late_reader_gets_everything_and_the_server_then_rests(ends):
    (stream, poller, client), inbox, chance = ends, MessageBuffer(), random.Random(0)
    messages, received = [chance.randbytes(size) for size in [0, 1, 2**18 - 5, 2**18, 3 * 2**20, *[21] * 30_000]], []
    for message in messages:
        stream.send(message)
    stream.flush()
    for _ in range(1000):
        if poller.poll(0):
            stream.flush()
        with suppress(BlockingIOError):
            inbox.add(client.recv(2**18))
        received += map(bytes, iter(inbox.take, None))
    assert [*map(hash, received)] == [*map(hash, messages)]
    assert poller.poll(0) == []


@pytest.mark.parametrize("unread", [0, 10, 2**22])
def test_a_client_that_has_gone_is_seen_to_have(ends, unread):
    stream, poller, client = ends
    stream.send(bytes(unread))
    stream.flush()
    assert stream.receive()
    client.close()
    stream.send(b"late")
    stream.flush()
    assert poller.poll(0)
    assert not stream.receive()


def test_half_a_message_is_never_delivered():
    inbox = MessageBuffer()
    for byte in framed(b"whole"):
        assert inbox.take() is None
        inbox.add(bytes([byte]))
    assert (inbox.take(), inbox.take()) == (b"whole", None)


def test_requests_to_a_stopped_server_do_not_block_and_arrive_in_order(start_server, monkeypatch):
    monkeypatch.setattr("kvplug.client.connections.sockets._ANSWER_SECONDS", 60)
    server, answered = start_server(), []
    connection = connect(Address.parse(server.address), 30, Faults())
    server.process.send_signal(signal.SIGSTOP)
    for number in range(40):
        call = calls.CountPooled(1, [bytes(32)] * (number % 2 * 10_000))
        connection.start(call, lambda answer, number=number: answered.append((number, type(answer))))
    server.process.send_signal(signal.SIGCONT)
    wait_until(lambda: len(answered) == 40)
    connection.close()
    assert answered == [(number, kvplug.ClosedError) for number in range(40)]


@pytest.mark.parametrize("thread", ["kvplug sending", "kvplug replies", "kvplug connection"])
def test_a_cache_that_cannot_start_a_thread_leaves_no_connection(start_server, monkeypatch, thread):
    server, start = start_server(), threading.Thread.start

    def start_or_refuse(self):
        if self.name == thread:
            raise RuntimeError("can't start new thread")
        start(self)

    with kvplug.Cache(server.config) as bystander:
        monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
        with pytest.raises(RuntimeError):
            kvplug.Cache(server.config)
        wait_until(lambda: bystander.status().clients == 1)

"""Records a conversation with a real server, into the file that it is given: tests/data/protocol-2-NAME.json.

A recording is never changed. For a new call or field, add it to `converse` and record a further file.
"""

import json
import os
import socket
import sys
import tempfile
from collections import deque
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec

import kvplug
from kvplug.core import calls
from kvplug.core.events import ChunkNote
from kvplug.core.namespace import Identity, Registration
from kvplug.core.status import WorkerStatus
from kvplug.core.terms import Terms
from kvplug.core.tiers import WorkerIOReport
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.framing import MessageBuffer, framed
from kvplug.testing import ServerProcess, wait_until


class Peer:
    """A client that knows only the framing."""

    def __init__(self, address):
        self._socket, self._messages = socket.socket(socket.AF_UNIX), MessageBuffer()
        self._socket.settimeout(30)
        wait_until(lambda: self._socket.connect_ex(Address.parse(address).for_clients) == 0)
        self.hello, descriptors, _, _ = socket.recv_fds(self._socket, 65536, 16)
        self.descriptors, self._early = len(descriptors), deque()
        for descriptor in descriptors:
            os.close(descriptor)

    def send(self, message):
        self._socket.sendall(framed(message))

    def receive(self, number):
        """The reply with that id, or with 0 the next push."""
        while not (found := [message for message in self._early if msgspec.msgpack.decode(message)[1] == number]):
            data = self._socket.recv(65536)
            assert data, "the server has hung up"
            self._messages.add(data)
            self._early += map(bytes, iter(self._messages.take, None))
        self._early.remove(found[0])
        return found[0]

    def close(self):
        self._socket.close()


@contextmanager
def peer_of_a_new_server():
    """The recordings were made with this config, so it stays."""
    with tempfile.TemporaryDirectory() as folder:
        tiers = [{"type": "cpu", "size": "1MiB"}, {"type": "gds", "path": folder, "size": "8MiB", "min_free": 0}]
        with ServerProcess({"tiers": tiers, "chunk_tokens": 8}) as server, closing(Peer(server.address)) as peer:
            yield peer


class Recorder:
    def __init__(self, peer):
        self.steps, self._peer, self._calls = [], peer, []

    def send(self, call):
        self._calls.append(call)
        self._peer.send(message := protocol.encode((protocol.PROTOCOL_VERSION, len(self._calls), call)))
        self.steps.append({"call": call.__struct_config__.tag, "sent": message.hex()})
        return len(self._calls)

    def receive(self, number):
        self.steps.append({"received": (message := self._peer.receive(number)).hex()})
        reply = protocol.decode_message(message, protocol.WireReply)
        kind = self._calls[number - 1].answer if number else protocol.OffloadPush
        return reply.exception() or protocol.decode(reply.result, kind)

    def ask(self, call):
        answer = self.receive(self.send(call))
        assert not isinstance(answer, Exception), (call, answer)
        return answer


def converse(recorder):
    ask, tenant = recorder.ask, kvplug.tenant_label("acme")
    digests, context = [bytes([n]) * 32 for n in range(1, 5)], calls.Context(tenant)
    layout = kvplug.Layout(block_size=4, block_bytes=2048, dtype="float16", arrangement="a", format="f", layers=("0",))
    registration = Registration(
        identity=Identity(name="model", revision="r1", engine="mock", settings='{"a":1}', hasher="sha256"),
        chunk_tokens=8,
        groups={"kv": layout},
        instance="engine-1",
        local_ranks=1,
        served_name="prod",
        process=7,
    )
    keys = [registration.namespace("kv") + digest for digest in digests]
    span = calls.Span(digests[:2], {"kv": [0, 1]}, context=context)

    ask(protocol.Ping())
    ask(calls.Register(1, registration))
    ask(calls.TakeChanges(1))
    ask(calls.Commit(1, ask(calls.Reserve(1, span, [])).ticket))
    ask(calls.Flush())
    ask(calls.LeaveNotes(1, [ChunkNote(keys[0], 0, b"note")]))
    ask(calls.TakeChanges(1))
    ask(calls.Exists(1, digests, "kv", 3.0, True, context))
    found = ask(calls.Lookup(1, digests, 0, 3.0, True, 3, 9, context, Terms("whole", 0.001, 0.5), {"kv": 0}))
    ask(calls.Claim(1, found.ticket))
    ask(calls.Release(1, ask(calls.Read(1, span, True, 3.0)).ticket))
    ask(calls.Release(1, found.ticket))
    ask(calls.CountRequest(1, 9, 0, 16))
    ask(calls.CountLoad(1, {"": 16}, 0.25))
    ask(calls.CountPooled(1, digests))
    ask(calls.Touch(1, digests))
    ask(calls.Retain(1, digests, "system prompt", 60.0, context))
    ask(calls.StopRetaining(1, "system prompt", context))
    later = calls.Span(digests[2:3], {"kv": [0]}, 2, digests[1], context=context)
    passage = ask(calls.ReservePassage(1, later, True, 3.0, digests[:3]))
    ask(calls.WritePassage(1, passage.ticket, passage.clears, 3.0))
    write = ask(calls.BeginWorkerWrite(1, keys[3:], context))
    ask(calls.ReportWorkerIO(WorkerIOReport("plain file I/O", 1, 1, False, 4096, 0.5, used=keys[:1], tenant=tenant)))
    ask(calls.Release(1, write.ticket))
    ask(calls.ReportPinning(WorkerStatus(process=7, device="cuda:0", pinned_bytes=4096, state="pinning")))

    blocks = {"kv": [(None, 2), (5, 2)]}
    offload = recorder.send(protocol.Offload("model", "engine-1", "export", digests[:2], 8, blocks, 20.0, tenant))
    ask(protocol.OffloadDone(recorder.receive(0).job, [protocol.RankOffloaded(kvplug.Rank(), "no such export")]))
    recorder.receive(offload)
    ask(protocol.Cancel(offload))

    ask(calls.GetStatus())
    ask(calls.ForgetWorker(1))
    ask(calls.ListChunks("model", "cpu"))
    ask(calls.Clear("prod", "cpu", tenant, True))
    ask(calls.Clear("model"))
    ask(calls.TakeChanges(1))
    ask(calls.Unregister(1))
    recorder.receive(recorder.send(calls.Touch(1, digests)))  # an error


if __name__ == "__main__":
    with peer_of_a_new_server() as peer:
        converse(recorder := Recorder(peer))
    with Path(sys.argv[1]).open("x") as file:
        print(json.dumps({"hello": peer.hello.hex(), "steps": recorder.steps}, indent=1), file=file)

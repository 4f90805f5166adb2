"""Every release serves and understands the recorded messages, and gets on with a later release's."""

import json
import socket
import threading
from contextlib import closing
from pathlib import Path
from typing import get_args

import msgspec
import pytest
from recorded_protocol import Peer, peer_of_a_new_server

import kvplug
from kvplug.client.connections.connecting import connect
from kvplug.core import calls
from kvplug.core.faults import Faults
from kvplug.server import protocol
from kvplug.server.address import Address
from kvplug.server.framing import framed

FILES = sorted(Path(__file__).parents[1].glob("data/protocol-2-*.json"))
CALLS = {kind.__struct_config__.tag: kind for kind in get_args(protocol.AnyCall)}
# Another server may choose other tickets and locations, and has other times and figures.
ANSWERS_THAT_VARY = {"getstatus", "listchunks", "takechanges", "reserve", "read", "reservepassage"}
TICKET_IN_ANSWER = {"lookup": 1, "reserve": 0, "read": 0, "reservepassage": 0, "beginworkerwrite": 0}
TAKES_A_TICKET = {"claim", "release", "commit", "writepassage"}

plain = msgspec.msgpack.decode
recordings = pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)


def read(file):
    """The Hello, and each message with whether the client sent it and the tag of its call."""
    recording, tags, steps = json.loads(file.read_text()), {0: "push"}, []
    for step in recording["steps"]:
        message = bytes.fromhex(step.get("sent") or step["received"])
        steps.append(("sent" in step, tags.setdefault(plain(message)[1], step.get("call")), message))
    return bytes.fromhex(recording["hello"]), steps


def recorded(tag, sent):
    return [plain(message) for *which, message in read(FILES[0])[1] if which == [sent, tag]]


def has_all_of(new, old, same_values=True):
    """`new` may have further fields, after the old ones or under other names."""
    if not same_values and None in (new, old):  # a tier that has not counted its chunks yet
        return True
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and has_all_of(new[key], old[key], same_values) for key in old)
    if isinstance(old, list):
        is_long_enough = isinstance(new, list) and len(new) >= len(old)
        return is_long_enough and all(has_all_of(a, b, same_values) for a, b in zip(new, old, strict=False))
    kinds = {float if type(value) is int else type(value) for value in (new, old)}
    return new == old if same_values else len(kinds) == 1


def test_every_call_has_a_recording():
    answered = {tag for file in FILES for sent, tag, message in read(file)[1] if not sent and not plain(message)[2]}
    assert answered == {*CALLS, "push"}


@recordings
def test_recorded_messages_are_understood_and_written_alike(file):
    hello, steps = read(file)
    assert has_all_of(plain(protocol.encode(protocol.decode_message(hello, protocol.Hello))), plain(hello))
    for sent, tag, message in steps:
        decoded = protocol.decode_message(message, protocol.WireRequest if sent else protocol.WireReply)
        if sent:
            again = protocol.encode(decoded)
        else:
            kind = protocol.OffloadPush if tag == "push" else CALLS[tag].answer
            again = protocol.encode_reply(decoded.id, decoded.exception() or protocol.decode(decoded.result, kind))
        assert has_all_of(plain(again), plain(message)), tag


@recordings
def test_recorded_requests_are_served(file):
    (hello, steps), tickets = read(file), {}
    with peer_of_a_new_server() as peer:
        assert (has_all_of(plain(peer.hello), plain(hello), same_values=False), peer.descriptors) == (True, 1)
        for sent, tag, message in steps:
            old = plain(message)
            if sent:
                if tag in TAKES_A_TICKET:
                    old[2][2] = tickets[old[2][2]]
                peer.send(protocol.encode(old))
                continue
            _, _, error, result = plain(peer.receive(old[1]))[:4]
            assert (error and error[0]) == (old[2] and old[2][0]), (tag, error)
            if (place := TICKET_IN_ANSWER.get(tag)) is not None:
                tickets[old[3][place]] = result[place]
                old[3][place] = result[place]
            assert (result is None) == (old[3] is None), tag
            assert has_all_of(result, old[3], same_values=tag not in ANSWERS_THAT_VARY), (tag, result, old[3])


def test_an_unset_field_of_the_keys_is_not_sent_to_servers_that_lack_it():
    (request,) = recorded("register", sent=True)
    again = plain(protocol.encode(protocol.decode_message(protocol.encode(request), protocol.WireRequest)))
    for part in "identity", "groups", "rank":
        assert again[2][2][part] == request[2][2][part]


def test_a_server_gets_on_with_a_later_client(start_server):
    def ask(call):
        peer.send(protocol.encode([2, 1, call, "a later field"]))
        return plain(peer.receive(1))[2:]

    registration = recorded("register", sent=True)[0][2][2]
    with closing(Peer(start_server().address)) as peer:
        assert ask(["teleport", 1])[0][0] == "ProtocolError"
        # A server that ignored it would give two kinds of KV one key.
        for part in registration["identity"], registration["groups"]["kv"], registration["rank"]:
            part["later"] = 1
            assert "later" in ask(["register", 1, registration])[0][1]
            del part["later"]
        assert ask(["register", 1, {**registration, "later": 1}, "a later field"]) == [None, None]
        assert ask([*recorded("countpooled", sent=True)[0][2], "a later field"]) == [None, 0]


def test_a_client_gets_on_with_a_later_server(tmp_path_factory):
    hello, status = plain(read(FILES[0])[0]), recorded("getstatus", sent=False)[0][3]
    hello[2]["later"], hello[3]["later"] = 1, b"fingerprint"
    status["later"] = status["tiers"][0]["later"] = status["counters"]["missed_tokens"]["later"] = 1
    status["workers"].append({**status["workers"][0], "state": "later"})
    changes = recorded("takechanges", sent=False)[1][3]
    known_events = len(changes["events"])
    changes["events"].append({"type": "Later"})
    replies = [[None, status], [None, changes], [["LaterError", "no"], None], [None, {"tiers": "malformed"}]]

    def serve():
        with listener.accept()[0] as connection:
            connection.sendall(protocol.encode([*hello, "a later field"]))
            for number, reply in enumerate(replies, 1):
                connection.recv(65536)
                for message in [2, 0, None, ["later push", 1]], [2, number, *reply, "a later field"]:
                    connection.sendall(framed(protocol.encode(message)))
            connection.recv(1)

    address, faults = Address(tmp_path_factory.mktemp("s") / "s"), Faults()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address.for_clients)
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        with closing(connect(address, 30, faults)) as connection:
            found = connection.call(calls.GetStatus())
            assert (found.counters.loaded_tokens, len(found.workers)) == (16, 1)
            assert "later" not in found.counters.missed_tokens
            assert len(connection.call(calls.TakeChanges(1)).events) == known_events > 0
            with pytest.raises(kvplug.KVPlugError, match=r"^no$"):
                connection.call(protocol.Ping())
            with pytest.raises(kvplug.ProtocolError, match="malformed"):
                connection.call(calls.GetStatus())
    assert faults.counts() == {}

"""Wraps Mooncake's client in the client process: with "rdma" it uses TCP, and refuses unregistered memory."""

import json
import os

import mooncake.store


def record(*fields):
    with open(os.environ["STRICT_CLIENT_LOG"], "a") as log:
        log.write(json.dumps(fields) + "\n")


class StrictClient(mooncake.store.MooncakeDistributedStore):
    def setup(self, host, metadata, segment, buffer, protocol, devices, master):
        record("setup", protocol, devices)
        self.is_strict, self.registered = protocol == "rdma", {}
        return super().setup(host, metadata, segment, buffer, "tcp", "", master)

    def register_buffer(self, address, size):
        record("register", size)
        self.registered[address] = size
        return -1 if os.environ.get("STRICT_CLIENT_REFUSES") else super().register_buffer(address, size)

    def unregister_buffer(self, address):
        del self.registered[address]
        return super().unregister_buffer(address)

    def batch_put_from_multi_buffers(self, names, pointers, lengths, replication):
        self.check("put", pointers, lengths)
        return super().batch_put_from_multi_buffers(names, pointers, lengths, replication)

    def batch_get_into_multi_buffers(self, names, pointers, lengths):
        self.check("get", pointers, lengths)
        return super().batch_get_into_multi_buffers(names, pointers, lengths)

    def check(self, direction, pointers, lengths):
        for value in zip(pointers, lengths, strict=True) if self.is_strict else ():
            for pointer, length in zip(*value, strict=True):
                inside = [0 <= pointer - start <= size - length for start, size in list(self.registered.items())]
                assert any(inside), "this memory is not registered"
                record(direction, inside[0], length)


mooncake.store.MooncakeDistributedStore = StrictClient

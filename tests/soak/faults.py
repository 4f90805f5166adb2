"""What the soak does to its world. Each fault lasts until it yields."""

import itertools
import os
import signal
from contextlib import contextmanager, suppress

import kvplug
from kvplug.testing import MockRequest

FAULTS = {}


def fault(function):
    FAULTS[function.__name__.replace("_", " ")] = contextmanager(function)


@fault
def erase_tenants(world, rng):
    """One that the clients keep storing for, and one that must then stay gone."""
    world.engine.save(request := MockRequest(range(32), f"erased {rng.random()}"))
    world.cache.clear(tenant=request.salt)
    world.cache.clear(tenant="large")
    yield
    assert not world.engine.load(request), "an erased chunk was served"
    assert kvplug.tenant_label(request.salt) not in {count.tenant for count in world.cache.list_chunks().counts}


@fault
def kill_a_client(world, rng):
    with world.absent(client := rng.choice(world.clients)):
        client.process.kill()
        client.process.join()
        yield
        client.start()


@fault
def stop_a_client(world, rng):
    with world.absent(client := rng.choice(world.clients)):
        os.kill(client.process.pid, signal.SIGSTOP)
        yield
        os.kill(client.process.pid, signal.SIGCONT)


@fault
def kill_the_server(world, rng):
    with world.absent(world.server):
        world.server.stop(signal.SIGKILL)
        yield
        world.server.start()


@fault
def restart_the_server(world, rng):
    with world.absent(world.server):
        assert world.server.stop() == 0
        world.server.start()
    yield


@fault
def stop_the_server(world, rng):
    world.server.process.send_signal(signal.SIGSTOP)
    yield
    world.server.process.send_signal(signal.SIGCONT)


@fault
def kill_valkey(world, rng):
    world.valkey.kill()
    yield
    world.valkey.start()


@fault
def stop_valkey(world, rng):
    world.valkey.pause()
    yield
    world.valkey.resume()


@fault
def damage_values(world, rng):
    script = "for _, key in ipairs(redis.call('keys', '*')) do redis.call('setrange', key, ARGV[1], 'junk') end"
    assert not world.valkey.run("eval", f"#!lua flags=allow-oom\n{script}", 0, rng.choice([8, 600]))
    yield


@fault
def damage_files(world, rng):
    files = sorted(world.disk.rglob("*.kv"))
    assert files
    for path, other in itertools.pairwise(files):
        with suppress(OSError), path.open("r+b") as file:  # it may have been evicted
            size = os.fstat(file.fileno()).st_size
            match rng.randrange(8) if size > 4100 else None:
                case 0:
                    file.truncate(rng.randrange(size))
                case 1:
                    os.pwrite(file.fileno(), b"junk", rng.randrange(4096, size - 4))
                case 2:
                    file.write(other.read_bytes()[:size])
                case 3:
                    path.unlink()
    yield


@fault
def fill_the_disk(world, rng):
    with suppress(OSError), (world.disk / "filler").open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    yield
    (world.disk / "filler").unlink()

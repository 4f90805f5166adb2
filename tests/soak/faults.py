"""What the soak does to its world. Each function starts a fault, yields while it lasts, and then ends it."""

import os
import signal
from contextlib import contextmanager, suppress

from engine_process import HANG_SECONDS
from shape import TIERS

import kvplug

FAULTS, EARLY_FAULTS = {}, set()


def fault(function):
    FAULTS[function.__name__.replace("_", " ")] = contextmanager(function)


def early_fault(function):
    """It replaces something whose memory is measured, and so would hide a leak. It comes only early in a run."""
    fault(function)
    EARLY_FAULTS.add(function.__name__.replace("_", " "))


@early_fault
def kill_the_server(world, rng):
    world.server_is_away = True
    world.server.stop(signal.SIGKILL)
    yield
    world.server.start()
    world.server_is_away = False


@early_fault
def restart_the_server(world, rng):
    world.server_is_away = True
    assert world.call(world.server.stop) == 0
    world.server.start()
    world.server_is_away = False
    yield


@early_fault
def kill_the_large_engine(world, rng):
    yield from _kill(world.engines["large"])


@early_fault
def reload_all_tiers(world, rng):
    settings = world.server.settings()
    settings["backing"]["write_queue"] = rng.randrange(60_000, 70_000)
    for tier in settings["tiers"][-2:]:
        tier["timeout_seconds"] = world.shape.store_timeout_seconds + rng.random() / 10
    assert _reload(world, settings)
    yield


@fault
def reload_the_config(world, rng):
    """A wrong file, and then one that replaces the disk tier."""
    settings = world.server.settings()
    assert not _reload(world, {**settings, "no_such_key": 1})
    settings["retain_share"] = rng.uniform(0.2, 0.3)
    settings["tiers"][TIERS.index("disk")] |= {"codec": rng.choice(["lz4", "none"]), "min_free": rng.randrange(4096)}
    assert _reload(world, settings)
    yield


# These three come before a short run's second half, so that the server has its usual threads and connections by then.
@fault
def kill_valkey(world, rng):
    world.deployment.valkey.kill()
    yield
    world.deployment.valkey.start()


@fault
def stall_valkey(world, rng):
    yield from _stall(world.deployment.valkey.process)


@fault
def send_a_burst(world, rng):
    world.board.bursts += 1
    yield


@fault
def kill_a_small_engine(world, rng):
    yield from _kill(rng.choice([engine for name, engine in world.engines.items() if name != "large"]))


@fault
def stall_a_rank(world, rng):
    yield from _stall(rng.choice(world.engines["large"].processes()[1:]))


@fault
def stall_a_scheduler(world, rng):
    yield from _stall(rng.choice(list(world.engines.values())).processes()[0])


@fault
def stall_the_server(world, rng):
    yield from _stall(world.server.process)


@fault
def stall_the_mooncake_master(world, rng):
    yield from _stall(world.deployment.mooncake.master.process)


@fault
def stall_the_mooncake_node(world, rng):
    yield from _stall(world.deployment.mooncake.nodes[0].process)


@fault
def damage_values(world, rng):
    script = """#!lua flags=allow-oom
        for _, key in ipairs(redis.call('keys', '*')) do
            if math.random() < 0.02 or string.find(key, ARGV[1], 1, true) then
                redis.call('setrange', key, 8, 'junk')
            end
        end"""

    def damage(label):
        assert not world.deployment.valkey.run("eval", script, 0, label)

    _damage(world, "valkey", damage)
    yield


@fault
def damage_files(world, rng):
    def damage(tier, label):
        files = sorted((world.deployment.disk / tier).rglob("*.kv"))
        for path in files:
            if label in path.name:
                _damage_file(path, "overwrite", rng)
            elif rng.random() < 0.02:
                _damage_file(path, rng.choice(["overwrite", "cut", "delete", rng.choice(files)]), rng)

    for tier in "disk", "gds":
        _damage(world, tier, lambda label, tier=tier: damage(tier, label))
    yield


@fault
def fill_the_disk(world, rng):
    filler = world.deployment.disk / "filler"
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    yield
    filler.unlink()


def _kill(engine):
    engine.kill()
    yield
    engine.start()


def _stall(process):
    process.send_signal(signal.SIGSTOP)
    yield
    process.send_signal(signal.SIGCONT)


def _reload(world, settings):
    """Whether the server took them. It would refuse during an erasure."""
    with world.eraser.paused(HANG_SECONDS):
        outcome = world.server.reload(settings)
        assert world.watch(HANG_SECONDS, lambda: outcome() is not None), "a reload hangs"
    return outcome()


def _damage(world, tier, damage):
    """Besides the engines' chunks, `damage` gets one of the probe's, so that some damage is surely met."""

    def damaged_chunks():
        return world.cache.status().tiers[TIERS.index(tier)].details["damaged_chunks"]

    def is_noticed():
        request = world.probe.store()
        world.probe.remove(request, TIERS[: TIERS.index(tier)])
        damage(kvplug.tenant_label(request.salt))
        world.probe.load(request)
        return damaged_chunks() > before

    before = world.call(damaged_chunks)
    assert world.watch(HANG_SECONDS, lambda: world.call(is_noticed)), f"the {tier} tier counts no damage"


def _damage_file(path, how, rng):
    """`how` may also be another file, whose bytes it then gets."""
    with suppress(OSError), path.open("r+b") as file:  # it may have been evicted, or be damaged already
        size = os.fstat(file.fileno()).st_size
        if how == "overwrite":
            os.pwrite(file.fileno(), b"junk", rng.randrange(4096, max(size - 4, 4097)))
        elif how == "cut":
            file.truncate(rng.randrange(size + 1))
        elif how == "delete":
            path.unlink()
        else:
            file.write(how.read_bytes()[:size])

"""Fair shares: a tenant that writes too much evicts its own chunks."""

import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from kvplug_storage_disk import DiskTier, Options, census, folder, keeper, scan, shares

ROOM = 8192
VALUE = [memoryview(bytes(ROOM))]
MODEST, GREEDY, THIRD = b"m" * 16, b"g" * 16, b"t" * 16


@pytest.fixture
def new_keys():
    chance = random.Random(0)
    return lambda label, count: [chance.randbytes(56) + label for _ in range(count)]


@pytest.fixture
def open_tier(disk):
    with ExitStack() as stack:

        def open_tier(chunks, share=0.5, **options):
            tier = stack.enter_context(closing(DiskTier(Options(disk.path, disk.size_for(chunks)), **options)))
            tier.set_tenant_share(share)
            return tier

        yield open_tier


@pytest.fixture
def no_scans(monkeypatch):
    """Nor does a write scan, since no folder of more than 16 files counts as small."""
    monkeypatch.setattr(keeper.Keeper, "_is_scan_due", lambda _: False)
    monkeypatch.setattr(scan, "_SAMPLE_FILES", 16)


def write(tier, keys):
    assert [tier.write([key], [VALUE]) for key in keys] == [[True]] * len(keys)
    return keys


@pytest.mark.parametrize("label", [MODEST, b""], ids=["labelled", "unlabelled"])
@pytest.mark.parametrize(("share", "kept"), [(0.5, 25), (None, 0)])
def test_a_modest_tenant_keeps_all_while_another_writes_twenty_times_the_tier(
    disk, open_tier, new_keys, label, share, kept
):
    tier = open_tier(60, share)
    modest, greedy = write(tier, new_keys(label, 25)), write(tier, new_keys(GREEDY, 1200))
    assert sum(tier.contains(modest)) == kept
    assert all(tier.contains(greedy[-33:])), "it may use the free room"
    assert disk.used_bytes() <= disk.size_for(60)


@pytest.mark.parametrize("ledger", ["kept", "lost"])
def test_it_holds_after_a_restart_before_any_scan(disk, open_tier, new_keys, no_scans, monkeypatch, ledger):
    monkeypatch.setattr(shares, "_CENSUS_FILES", 256)
    first = open_tier(600, None)
    modest = write(first, new_keys(MODEST, 150))
    write(first, new_keys(GREEDY, 420))
    assert all(first.contains(modest))
    if ledger == "lost":
        os.unlink(folder.Folder(disk.path).ledger)
    tier = open_tier(600)
    for label in [GREEDY, THIRD] * 5:
        write(tier, new_keys(label, 50 if label == GREEDY else 5))
    assert len(tier.evicted()) > 250
    assert all(tier.contains(modest))


@pytest.mark.parametrize("chunks", [16, 60])
def test_it_holds_when_threads_of_two_processes_write(disk, open_tier, new_keys, chunks):
    tiers = [open_tier(chunks), open_tier(chunks, tends=False)]
    modest = write(tiers[0], new_keys(MODEST, chunks * 3 // 8))
    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(tier.write, new_keys(GREEDY, 5 * chunks), [VALUE] * 5 * chunks) for tier in tiers * 2]
    assert sum(sum(call.result()) for call in calls) > chunks
    assert all(tiers[0].contains(modest))


def test_a_process_sees_that_another_has_filled_the_tier(open_tier, new_keys, no_scans):
    tier = open_tier(100)
    tier._space.scan()
    modest = write(tier, new_keys(MODEST, 10))
    write(open_tier(100), new_keys(GREEDY, 200))
    modest += write(tier, new_keys(MODEST, 10))
    assert all(tier.contains(modest))


def test_room_comes_from_the_tenant_over_its_share_oldest_first_and_tails_before_heads(open_tier, new_keys):
    tier = open_tier(40)
    write(tier, new_keys(MODEST, 10))
    first, second = new_keys(GREEDY, 15), new_keys(GREEDY, 15)
    for prompt in first, second:
        assert all(tier.write(prompt, [VALUE] * 15))
    tier.touch(first)
    write(tier, new_keys(THIRD, 4))
    assert tier.evicted() == second[::-1][:4]


def test_a_write_that_waited_still_takes_room_from_a_tenant_over_its_share(open_tier, new_keys):
    tier = open_tier(20)
    tier.touch(waiting := new_keys(MODEST, 3))
    write(tier, new_keys(GREEDY, 30))
    assert all(tier.contains(write(tier, waiting)))


def test_the_oldest_chunk_goes_when_nobody_is_over(open_tier, new_keys):
    tier = open_tier(30)
    oldest, *_ = (write(tier, new_keys(label, 10)) for label in (MODEST, GREEDY, THIRD))
    write(tier, new_keys(THIRD, 2))
    assert tier.evicted() == oldest[:2]


def test_the_write_that_asks_for_room_counts(open_tier, new_keys):
    tier = open_tier(30, share=0.35)
    *_, newest = (write(tier, new_keys(label, 10)) for label in (MODEST, GREEDY, THIRD))
    write(tier, new_keys(THIRD, 2))
    assert tier.evicted() == newest[:2]


def test_a_chunk_larger_than_the_share_evicts_nobody_within_theirs(open_tier, new_keys):
    tier = open_tier(20, share=0.3)
    kept = write(tier, [key for number in range(4) for key in new_keys(bytes([number]) * 16, 5)])
    assert tier.write(new_keys(GREEDY, 1), [VALUE * 12]) == [False]
    assert all(tier.contains(kept))


def test_a_scan_finds_a_tenants_oldest_behind_other_tenants_older_chunks(open_tier, new_keys, no_scans, monkeypatch):
    monkeypatch.setattr(scan, "MAX_VICTIMS", 10)
    tier = open_tier(80)
    tier._space.scan()
    write(tier, new_keys(MODEST, 15))
    greedy = write(tier, new_keys(GREEDY, 65))
    tier._space.scan()
    monkeypatch.delattr(shares.Shares, "_sample_keys")
    write(tier, new_keys(GREEDY, 8))
    assert tier.evicted() == greedy[:8]


def test_many_small_tenants_take_no_memory_and_hide_no_large_one():
    counted, chance = census.Census(), random.Random(0)
    for page in range(400):
        tenants = [f"{page} {number}" for number in range(250)] + ["large"] * 3
        counted.count([folder.File(0, "", ROOM, b"", tenant) for tenant in chance.sample(tenants, len(tenants))])
        assert len(counted.holding_more_than(0)) <= 4096
    assert counted.largest(1) == {"large": 1200 * ROOM}


def test_usage_has_the_ten_largest_tenants_also_after_a_restart_and_with_shares_off(open_tier, new_keys):
    first = open_tier(200, None, tends=False)
    for count in range(1, 13):
        write(first, new_keys(bytes([count]) * 16, count))
    tier = open_tier(200, None, tends=False)
    tier._space.scan()
    write(tier, write(tier, new_keys(b"", 20))[:5])
    expected = [("", 20 * ROOM), *((f"{count:02x}" * 16, count * ROOM) for count in range(12, 3, -1))]
    assert list(tier.usage().largest_tenants.items()) == expected

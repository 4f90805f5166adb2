import threading

from kvplug.testing import wait_until
from kvplug_storage_mooncake.removals import Removals


def test_a_removal_waits_for_reads_of_its_names_and_hides_them_from_later_ones():
    removals, events = Removals(), []

    def remove():
        with removals.removing(["a"]):
            events.append("removed")

    def readable():
        with removals.reading(["a", "b", "b"]) as names:
            return names

    with removals.reading(["a"]):
        (remover := threading.Thread(target=remove)).start()
        wait_until(lambda: readable() == ["b"])
        with removals.removing(["b"]):
            events.append("another name")
        events.append("read")
    remover.join()
    assert (events, readable()) == (["another name", "read", "removed"], ["a", "b"])

from functools import partial

from egress_proxy.ramp.caches import Entry, evict


def test_the_namespace_that_holds_most_loses_its_oldest_until_it_no_longer_does():
    dropped = []
    held = [("ops", 5), ("bank", 25), *[("shop", 10)] * 5]
    entries = [Entry(*each, partial(dropped.append, place)) for place, each in enumerate(held)]
    evict(entries, 31)
    assert dropped == [2, 3, 4, 1]

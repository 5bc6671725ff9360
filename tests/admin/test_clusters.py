import uuid

from outbox.models.heartbeat import Cluster


def test_a_cluster_that_has_stopped_beating_shows_beside_one_that_works(root, client, clock):
    for host in ("hung", "working"):
        clock.shift(61)
        Cluster(id=uuid.uuid4(), name="waybill", host=host, pid=7).beat()
    page = client.get("/office/outbox/cluster/").text
    assert page.index("hung") < page.index("Stale") < page.index("working") < page.index("Alive")

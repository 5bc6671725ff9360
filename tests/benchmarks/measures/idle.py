"""What a cluster costs with nothing to do. The runs are clusters side by side, since they hardly touch the cores."""

import time

from capabilities.proofs import new_secret_key
from tests.benchmarks import usage
from tests.benchmarks.report import Goal
from tests.support.processes import until

DID = "did:web:registry.example"
APPS = ("outbox.files", "outbox.documents", "escrow", "capabilities")
SETTINGS = """
OUTBOX |= {{"STAGING_DIR": "{folder}/staging", "NODE": "berlin", "PEERS": ["paris"]}}
ESCROW = {{"REMOTES": ["casino"]}}
CAPABILITIES = {{"SIGNING_KEY": "{key}", "REGISTRY": "registry", "REGISTRY_DID": "{did}"}}
"""
# Every job but the hourly ones ticks a whole number of times in this.
SECONDS = 30


def measure(rig):
    """The processor time and the growth of an idle cluster, with every app in use"""
    projects = [_project(rig) for _ in range(rig.options.runs)]
    clusters = [project.cluster() for project in projects]
    for project in projects:
        project.wait_until_beating()
    # The first runs linger, and each worker has yet to connect.
    time.sleep(rig.scaled(5, least=2))
    rows = [_rows(rig, project) for project in projects]
    started, before = time.monotonic(), _used(rig, projects, clusters)
    time.sleep(seconds := rig.scaled(SECONDS, least=3))
    elapsed, after = time.monotonic() - started, _used(rig, projects, clusters)
    grown = {}
    for project, cluster, was in zip(projects, clusters, rows, strict=True):
        assert cluster.process.poll() is None, cluster.output
        assert not project.count("outbox_heartbeat WHERE last_error <> ''"), "a job is failing"
        grown |= {table: count for table, count in _rows(rig, project).items() if count > was[table]}

    def shares(whose):
        return [100 * (end - start) / elapsed for start, end in zip(before[whose], after[whose], strict=True)]

    rig.row(f"Idle for {seconds} s: all the cluster's processes, of a core", shares("cluster"), "%", goal=Goal("<", 5))
    if rig.on_postgres:
        rig.row(f"Idle for {seconds} s: the server's processes that serve it, of a core", shares("server"), "%")
    measure = " ".join([f"Idle for {seconds} s: tables that grew, of {len(rows[0])}", *grown])
    rig.row(measure, [len(grown)], "", goal=Goal("≤", 0))


def _project(rig):
    project = rig.project({}, SETTINGS.format(folder=rig.folder(), key=new_secret_key(), did=DID), apps=APPS)
    remotes = project.spawn(f"from tests.benchmarks.seeds.every_app import serve\nserve('berlin', '{DID}')")
    until(lambda: "serving" in remotes.output or remotes.process.poll())
    assert remotes.process.poll() is None, remotes.output
    return project


def _rows(rig, project):
    counts = (f"SELECT '{table}', count(*) FROM {table}" for table in rig.database.tables(project.url))
    return dict(project.query(" UNION ALL ".join(counts)))


def _used(rig, projects, clusters):
    return {
        "cluster": [usage.cpu_seconds(usage.tree(cluster)) for cluster in clusters],
        "server": [usage.cpu_seconds(rig.database.backends(each.url)) for each in projects if rig.on_postgres],
    }

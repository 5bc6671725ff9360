"""A throwaway PostgreSQL server on loopback."""

import os
import pwd
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support.processes import find_program, free_port

MISSING = "PostgreSQL's server programs (initdb, pg_ctl) are not installed"


def find_programs():
    candidates = [find_program("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)]
    return next((Path(path).resolve().parent for path in candidates if path), None)


def version():
    programs = find_programs()
    return subprocess.check_output([programs / "postgres", "--version"], text=True).strip() if programs else MISSING


class Postgres:
    def __init__(self, *, fsync=False):
        self.programs = find_programs()
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="waybill-postgres-"))
        self.options = f"-p {self.port} -k {self.folder} -h 127.0.0.1 -c fsync={'on' if fsync else 'off'}"
        self.account = {}
        if os.geteuid() == 0:
            # The server refuses to run as root.
            nobody = pwd.getpwnam("nobody")
            self.account = {"user": nobody.pw_uid, "group": nobody.pw_gid}
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)

    def __enter__(self):
        self.make_data()
        self._control("start")
        return self

    def make_data(self):
        self._run("initdb", "-U", "waybill", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")

    def __exit__(self, *exc_info):
        self._control("stop")
        shutil.rmtree(self.folder)

    def _control(self, verb):
        self._run("pg_ctl", verb, "-w", "-m", "fast", "-l", self.folder / "log", "-o", self.options)

    def _run(self, program, *arguments):
        command = [self.programs / program, "-D", self.folder / "data", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=self.folder, **self.account)

    def url(self, name="postgres"):
        return f"postgresql://waybill@127.0.0.1:{self.port}/{name}"

    def new_database(self, name=None):
        name = name or f"waybill_{uuid.uuid4().hex}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

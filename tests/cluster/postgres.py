"""A real PostgreSQL server, which asks for a password."""

import os
import pwd
import secrets
import signal
import subprocess
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psycopg2
import pytest

from tests.cluster.servers import Server, free_port, program

USER = "modelyard"


class Postgres(Server):
    def __init__(self, folder, address):
        self.address, self.port = address, free_port(address)
        self.environment = {"PGPASSWORD": secrets.token_hex(16)}
        data, options = folder / "data", {"cwd": folder, **_unprivileged(folder)}
        (folder / "password").write_text(self.environment["PGPASSWORD"])
        subprocess.run(
            [
                program("initdb"),
                data,
                "-U",
                USER,
                "--pwfile=password",
                "-E",
                "UTF8",
                "--locale=C",
                "--no-sync",
            ],
            capture_output=True,
            check=True,
            **options,
        )
        (data / "pg_hba.conf").write_text("host all all all scram-sha-256\n")
        super().__init__(
            [program("postgres"), "-D", data, "-h", address, "-p", self.port, "-k", "", "-F"],
            folder / "postgres.log",
            self._answers,
            signal.SIGQUIT,  # as abrupt as a crash, but it ends the server's children too
            **options,
        )

    def settings(self):
        """A `registry` block with a new, empty database. Its users need `environment`."""
        name = f"test_{secrets.token_hex(6)}"
        self.execute("postgres", f"CREATE DATABASE {name}")
        return {"url": f"postgresql://{USER}@{self.address}:{self.port}/{name}"}

    def execute(self, database, statement):
        """`database` is a name, or the URL of one."""
        login = {
            "host": self.address,
            "port": self.port,
            "user": USER,
            "password": self.environment["PGPASSWORD"],
        }
        with closing(psycopg2.connect(dbname=database.rpartition("/")[2], **login)) as connection:
            connection.autocommit = True
            cursor = connection.cursor()
            cursor.execute(statement)
            return cursor.fetchall() if cursor.description else []

    def _answers(self):
        with suppress(psycopg2.OperationalError):
            return self.execute("postgres", "SELECT 1")
        return False


@contextmanager
def postgres_server(address="127.0.0.1"):
    # Not under pytest's own folder, which only its owner may enter.
    with tempfile.TemporaryDirectory(prefix="postgres-") as folder:
        server = Postgres(Path(folder), address)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def _unprivileged(folder):
    """PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    try:
        account = pwd.getpwnam("postgres")
    except KeyError:
        pytest.skip("PostgreSQL cannot run as root, and there is no user postgres")
    os.chown(folder, account.pw_uid, account.pw_gid)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}

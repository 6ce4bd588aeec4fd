"""Real PostgreSQL and SeaweedFS, on loopback."""

import json
import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psycopg

from .load import wait_until
from .programs import daemon, free_ports, need, run

BUCKET = "pictures"


class Postgres:
    def __init__(self, folder):
        [self.port] = free_ports(1)
        self.folder, self.process = folder, None
        # It refuses to run as root.
        self.options = {"cwd": folder, **({"user": "nobody"} if os.getuid() == 0 else {})}
        folder.chmod(0o777)
        run(
            "initdb",
            "--auth=trust",
            "--username=tester",
            "--no-sync",
            "--encoding=UTF8",
            "--locale=C",
            "data",
            **self.options,
        )

    def url(self, name="postgres"):
        return f"postgresql://tester@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        name = f"store_{os.urandom(4).hex()}"
        with psycopg.connect(self.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        def answers():
            with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
                return True

        command = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self.options)
        wait_until(answers)

    def crash(self):
        """Its immediate shutdown, after which it must recover from its write-ahead log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()


@contextmanager
def postgres():
    need("initdb", "postgres")
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(Path(folder))
        try:
            server.start()
            yield server
        finally:
            server.crash()


@contextmanager
def seaweedfs(folder):
    """Yields the variables that lead to its S3 API, which has the bucket BUCKET."""
    need("weed")
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    identity = {"name": "tester", "credentials": [{"accessKey": "id", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = ["-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.volumeSizeLimitMB=64"]
    flags += ["-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=f.sock"]
    flags += ["-volume.max=100", "-master.electionTimeout=1s", "-master.heartbeatInterval=100ms"]

    def listens():
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports["s3.port"])):
            return True

    with daemon(folder, "weed", "server", *flags, *(f"-{name}={port}" for name, port in ports.items())):
        wait_until(listens)
        master = f"-master=127.0.0.1:{ports['master.port']}.{ports['master.port.grpc']}"
        filer = f"-filer=127.0.0.1:{ports['filer.port']}.{ports['filer.port.grpc']}"
        run("weed", "shell", master, filer, input=f"s3.bucket.create -name {BUCKET}\n", timeout=120)
        yield {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "id",
            "AWS_SECRET_ACCESS_KEY": "secret",
            "AWS_REGION": "us-east-1",
        }

"""Run the lifecycle tests on PostgreSQL and MySQL, whose programs are in the folder given."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy

from mlflow_conformal.cli.server import free_port

PROGRAMS = Path(sys.argv[1]).absolute()
NAMES = ("lifecycle", "stores", "feedback", "status")
TESTS = [Path(__file__).with_name(f"test_{name}.py") for name in NAMES]
IS_ROOT = os.getuid() == 0


def postgresql(data, port):
    user = {"user": "nobody"} if IS_ROOT else {}  # It refuses to run as root.
    if IS_ROOT:
        shutil.chown(data, **user)
    start = [PROGRAMS / "initdb", "-D", data, "-U", "test", "-A", "trust", "-E", "UTF8"]
    subprocess.run(start, check=True, stdout=subprocess.DEVNULL, cwd=data, **user)
    command = [PROGRAMS / "postgres", "-D", data, "-h", "127.0.0.1", "-p", str(port), "-k", data]
    server = subprocess.Popen(command, stderr=subprocess.DEVNULL, cwd=data, **user)
    return server, f"postgresql+psycopg2://test@127.0.0.1:{port}/postgres"


def mysql(data, port):
    command = [
        PROGRAMS / "mysqld",
        "--no-defaults",
        f"--datadir={data}",
        *["--user=root"] * IS_ROOT,
    ]
    subprocess.run([*command, "--initialize-insecure"], check=True, stderr=subprocess.DEVNULL)
    command += [
        "--bind-address=127.0.0.1",
        f"--port={port}",
        f"--socket={data}/socket",
        "--mysqlx=0",
    ]
    server = subprocess.Popen(command, stderr=subprocess.DEVNULL)
    return server, f"mysql+pymysql://root@127.0.0.1:{port}/mysql"


@contextmanager
def database(start):
    with tempfile.TemporaryDirectory() as data:
        server, uri = start(data, free_port())
        try:
            while True:
                try:
                    connection = sqlalchemy.create_engine(
                        uri, isolation_level="AUTOCOMMIT"
                    ).connect()
                    break
                except sqlalchemy.exc.OperationalError:
                    if server.poll() is not None:
                        raise
                    time.sleep(0.5)
            with connection:
                connection.exec_driver_sql("CREATE DATABASE mlflow")
            connection.engine.dispose()
            yield f"{uri.rpartition('/')[0]}/mlflow"
        finally:
            server.terminate()
            server.wait()


failed = 0
for start in (postgresql, mysql):
    with database(start) as uri:
        print(start.__name__, flush=True)
        command = [sys.executable, "-m", "pytest", "-q", *(sys.argv[2:] or TESTS)]
        failed |= subprocess.run(command, env=os.environ | {"CONFORMAL_STORE": uri}).returncode
sys.exit(failed)

"""Real Postgres, Redis and certmark processes, on free loopback ports."""

import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from certmark import Client

API_KEY = "key-for-tests"
CERTMARK = [sys.executable, "-m", "certmark"]


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    if found is None:
        pytest.skip(f"needs {name}")
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=180):
    """The first true value of `condition`. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


def environment(**settings):
    """This process's environment, with no CERTMARK_ setting but the ones given."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("CERTMARK_")}
    return plain | {f"CERTMARK_{name.upper()}": str(value) for name, value in settings.items()}


def command(*arguments, cwd=None, **settings):
    line, env = [*CERTMARK, *map(str, arguments)], environment(**settings)
    return subprocess.run(line, env=env, cwd=cwd, capture_output=True, text=True)


def shell(script, cwd, **settings):
    """What a script prints, with this environment's programs on its path. It must succeed."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = environment(**settings) | {"PATH": path}
    done = subprocess.run(["bash", "-ec", script], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for each in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


@contextmanager
def running(command, **options):
    process = subprocess.Popen(list(map(str, command)), stdin=subprocess.DEVNULL, **options)
    with process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process)


def _accepts(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def redis():
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with running(command, stdout=subprocess.DEVNULL):
        until(lambda: _accepts(port))
        yield f"redis://127.0.0.1:{port}"


@contextmanager
def postgres():
    """Yields a function that makes an empty database and returns its URL."""
    folders = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    initdb, control = program("initdb", *folders), program("pg_ctl", *folders)
    # Postgres refuses to run as root.
    user, port = "postgres" if os.geteuid() == 0 else None, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(*command):
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        def new_database():
            name = f"test_{time.time_ns()}"
            with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name}")
            return f"{url}/{name}"

        url = f"postgresql://certmark@127.0.0.1:{port}"
        run(initdb, "-D", "data", "-U", "certmark", "-A", "trust", "-E", "UTF8", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -F"
        run(control, "start", "-D", "data", "-l", "log", "-o", options, "--wait")
        try:
            yield new_database
        finally:
            run(control, "stop", "-D", "data", "-m", "immediate")


class Server:
    """A `certmark serve` process, with a typed client and a bare HTTP one."""

    def __init__(self, process, settings, key):
        self.process, self.settings = process, settings
        self.greeting = process.stdout.readline()
        self.url = re.search(r"http://\S+", self.greeting)[0]
        self.client = Client(self.url, key)
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=300)

    def command(self, *arguments, cwd=None):
        return command(*arguments, cwd=cwd, url=self.url, api_key=API_KEY)

    def embedded_worker(self):
        return until(psutil.Process(self.process.pid).children)[0]


@contextmanager
def serving(**settings):
    settings = {"api_key": API_KEY} | settings
    command = [*CERTMARK, "serve", "--port", "0"]
    with running(
        command, env=environment(**settings), stdout=subprocess.PIPE, text=True
    ) as process:
        server = Server(process, settings, settings["api_key"] or "none")
        with server.client, server.http:
            yield server


def working(server, **variables):
    """A `certmark worker` process for the server's cluster."""
    settings = {name: value for name, value in server.settings.items() if name != "api_key"}
    return running([*CERTMARK, "worker"], env=environment(**settings) | variables)

"""Real Postgres, Redis, S3 and certmark processes, on free loopback ports."""

import copy
import io
import logging
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import cycle, repeat
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import psycopg
import pytest

from certmark import Client
from certmark.cli.main import main

API_KEY = "key-for-tests"
CERTMARK = [sys.executable, "-m", "certmark"]

_INTERRUPTED = 130
# Postgres and PgBouncer refuse to run as root.
_UNPRIVILEGED = "postgres" if os.geteuid() == 0 else None
_WEED_PARTS = ("master", "volume", "filer", "s3")


def program(name, *folders):
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, folders)]))
    if found is None:
        pytest.skip(f"needs {name}")
    return found


def _own_ports():
    """This test process's share of the ports below those that the system hands out.

    Any outgoing connection may take one of the system's before our server has bound it. The order
    is random, so that two runs on one machine seldom meet.
    """
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(
        range(20_000 + worker, 32_768, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    )
    secrets.SystemRandom().shuffle(ports)
    return cycle(ports)


_PORTS = _own_ports()


def free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := next(_PORTS))):
            return port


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
    if "PYTEST_XDIST_WORKER" in plain:  # Tests that run side by side have one core each.
        plain.setdefault("OMP_NUM_THREADS", "1")
    return plain | {f"CERTMARK_{name.upper()}": str(value) for name, value in settings.items()}


def command(*arguments, cwd=None, **settings):
    """Run a command in this process, with the environment, folder and pipes of a new one.

    That saves the seconds which Python takes to import certmark.
    """
    line, env = ["certmark", *map(str, arguments)], environment(**settings)
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
        stack.enter_context(patch.dict(os.environ, env, clear=True))
        stack.enter_context(patch.object(sys, "argv", line))
        # Without pytest's handlers, a logged warning goes to standard error.
        stack.enter_context(patch.object(logging.root, "handlers", []))
        stack.enter_context(chdir(cwd or "."))
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as ended:
            main()
    if ended.value.code == _INTERRUPTED:  # The command caught a Ctrl-C that was meant for pytest.
        raise KeyboardInterrupt
    printed = (pipe.buffer.getvalue().decode() for pipe in (out, err))
    return subprocess.CompletedProcess(line, ended.value.code, *printed)


def command_in_new_process(*arguments, cwd=None, **settings):
    """For `serve` and `worker`, which take over their process, and for what a start decides."""
    line, env = [*CERTMARK, *map(str, arguments)], environment(**settings)
    return subprocess.run(line, env=env, cwd=cwd, capture_output=True, text=True)


def shell(script, cwd, **settings):
    """What a script prints, with this environment's programs on its path. It must succeed."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    env = environment(**settings) | {"PATH": path}
    done = subprocess.run(["bash", "-ec", script], env=env, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def descendants(process):
    return {child.pid for child in psutil.Process(process.pid).children(True)}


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
def _listening(port, command, **options):
    """A server's process, once it accepts connections on `port`."""
    with running(command, **options) as process:
        until(lambda: process.poll() is not None or _accepts(port))
        assert process.poll() is None, f"{command[0]} has stopped"
        yield process


@contextmanager
def redis(port=None):
    port = port or free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with _listening(port, command, stdout=subprocess.DEVNULL):
        yield f"redis://127.0.0.1:{port}"


@contextmanager
def redis_with_tls(folder, name):
    """Yields its URL, and the certificate that it signed for itself and for `name`."""
    port, key, certificate = free_port(), folder / "key.pem", folder / "certificate.pem"
    signing = [program("openssl"), "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=r"]
    signing += ["-addext", f"subjectAltName={name}", "-keyout", key, "-out", certificate]
    subprocess.run(signing, check=True, capture_output=True)
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", 0, "--tls-port", port]
    command += ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with _listening(port, [*command, "--save", ""], stdout=subprocess.DEVNULL):
        yield f"rediss://127.0.0.1:{port}", certificate


@contextmanager
def pgbouncer(database_url):
    """Yields the database's URL through a pool of three connections in transaction mode."""
    direct, port = httpx.URL(database_url), free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        (settings := Path(folder, "pgbouncer.ini")).write_text(
            f"[databases]\n* = host={direct.host} port={direct.port} user=certmark\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 3\n"
        )
        command = [program("pgbouncer", "/usr/sbin"), "--quiet", settings]
        with _listening(port, command, user=_UNPRIVILEGED):
            yield str(direct.copy_with(port=port))


@contextmanager
def proxy(url, prefix):
    """nginx, serving `url` under `prefix` and nothing else. Yields the address with the prefix."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        (settings := Path(folder, "nginx.conf")).write_text(
            "daemon off; master_process off; pid pid; events {} http { access_log off; "
            + "".join(f"{kind}_temp_path {kind}; " for kind in kinds)
            + f"server {{ listen 127.0.0.1:{port}; "
            f"location {prefix}/ {{ proxy_pass {url}/; }} }} }}"
        )
        command = [program("nginx", "/usr/sbin"), "-p", folder, "-e", "stderr", "-c", settings]
        with _listening(port, command):
            yield f"http://127.0.0.1:{port}{prefix}"


def with_disk(folder, size):
    """A command under which a server has a small file system at `folder`, seen by it alone."""
    mount = f'mount -t tmpfs -o size={size} tmpfs "{folder}" && exec "$@"'
    under = [program("unshare"), "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*under, "true"]).returncode:
        pytest.skip("needs a mount namespace")
    return under


def seen_by(server, folder):
    return Path(f"/proc/{getattr(server, 'process', server).pid}/root{folder}")


def fill(path, leaving=0):
    """Write `path` until its disk is full, and then free so many bytes."""
    with pytest.raises(OSError, match="No space"), path.open("wb", 0) as filler:
        filler.writelines(repeat(bytes(4096)))
    os.truncate(path, path.stat().st_size - leaving)


def postgres_program(name):
    return program(name, *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))


@contextmanager
def postgres():
    """Yields a function that returns an empty database's URL.

    Its `crash` restarts the server, and within its `read_only` the server refuses every write.
    """
    initdb, control = postgres_program("initdb"), postgres_program("pg_ctl")
    user, port = _UNPRIVILEGED, free_port()
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def run(*command):
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        def new_database(options=""):
            name = f"test_{time.time_ns()}"
            with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {name} {options}")
            return f"{url}/{name}"

        @contextmanager
        def read_only():
            setting = "default_transaction_read_only"
            with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
                connection.execute(f"SET {setting} = off")
                try:
                    connection.execute(f"ALTER SYSTEM SET {setting} = on")
                    connection.execute("SELECT pg_reload_conf(), pg_sleep(0.3)")
                    yield
                finally:
                    connection.execute(f"ALTER SYSTEM RESET {setting}")
                    connection.execute("SELECT pg_reload_conf()")

        url = f"postgresql://certmark@127.0.0.1:{port}"
        run(initdb, "-D", "data", "-U", "certmark", "-A", "trust", "-E", "UTF8", "--no-sync")
        options = f"-h 127.0.0.1 -p {port} -k {folder} -F"
        run(control, "start", "-D", "data", "-l", "log", "-o", options, "--wait")
        again = "restart", "-D", "data", "-l", "log", "-m", "immediate", "--wait"
        new_database.crash, new_database.read_only = lambda: run(control, *again), read_only
        try:
            yield new_database
        finally:
            run(control, "stop", "-D", "data", "-m", "immediate")


@contextmanager
def s3(folder):
    """SeaweedFS with the bucket `blobs`. Yields its process, and the variables that reach it."""
    flags = {f"{part}.port{kind}": free_port() for part in _WEED_PARTS for kind in ("", ".grpc")}
    flags |= {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3": "true"}
    flags |= {"master.telemetry": "false", "s3.port.iceberg": 0, "volume.max": 20}
    flags |= {"master.volumeSizeLimitMB": 64, "volume.minFreeSpace": 0}
    variables = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{flags['s3.port']}",
        "AWS_REGION": "us-east-1",
        "AWS_ACCESS_KEY_ID": "tests",
        "AWS_SECRET_ACCESS_KEY": "secret-of-the-bucket",
    }
    line = [program("weed"), "server", *(f"-{name}={value}" for name, value in flags.items())]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with _listening(
        flags["s3.port"], line, env=os.environ | variables, cwd=folder, **quiet
    ) as process:
        bucket = f"http://127.0.0.1:{flags['filer.port']}/buckets/blobs/"
        httpx.post(bucket).raise_for_status()
        yield process, variables


class Server:
    """A `certmark serve` process, with a typed client and a bare HTTP one."""

    def __init__(self, process, settings, key):
        self.process, self.settings, self.project = process, settings, "default"
        self.greeting = process.stdout.readline()
        self.url = re.search(r"http://\S+", self.greeting)[0]
        self._connect(key)

    def _connect(self, key):
        self.key, self.client = key, Client(self.url, key)
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=300)

    @contextmanager
    def new_project(self):
        """The same server, as the owner of an empty project sees it."""
        view = copy.copy(self)
        view.project = f"project {secrets.token_hex(4)}"
        view._connect(view.new_key("owner"))
        with view.client, view.http:
            yield view

    def new_key(self, role):
        return self.operate("keys", "create", role, "--project", self.project, "--role", role)

    def command(self, *arguments, cwd=None):
        return command(*arguments, cwd=cwd, url=self.url, api_key=self.key)

    def operate(self, *arguments):
        """The output of an operator's command, run with this server's settings."""
        done = command(*arguments, **self.settings)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def embedded_worker(self):
        return until(psutil.Process(self.process.pid).children)[0]


@contextmanager
def serving(*, port=0, log=None, under=(), **settings):
    """`log` is an open file for standard error, and `under` a command to run the server with."""
    settings = {"api_key": API_KEY} | settings
    command, env = [*under, *CERTMARK, "serve", "--port", port], environment(**settings)
    with running(command, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as process:
        server = Server(process, settings, settings["api_key"] or "none")
        with server.client, server.http:
            yield server


def working(server, log=None, under=(), **variables):
    """A `certmark worker` process for the server's cluster."""
    settings = {name: value for name, value in server.settings.items() if name != "api_key"}
    return running(
        [*under, *CERTMARK, "worker"], env=environment(**settings) | variables, stderr=log
    )

"""A stand-in for Databricks' Unity Catalog, for MLflow's own client, on a free loopback port.

It speaks the part of the REST API that gating uses, with the real one's known limits: lower-case
names and aliases, short tags with plain keys, a paged search in no useful order, and storage that
opens only to the credentials that it hands out.
"""

import json
import os
import re
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx

from support import registries

_TOKEN, _PREFIX, _PAGE = "token-for-tests", "/api/2.0/mlflow/unity-catalog/", 2


class Catalog:
    """`s3` are the variables of `servers.s3`, which holds the versions' files."""

    def __init__(self, s3):
        self.s3, self.versions, self.aliases = s3, defaultdict(list), defaultdict(dict)

    def register(self, name, folder, status="READY"):
        """Returns the version's tags, which change as the client changes them."""
        number = str(len(self.versions[name]) + 1)
        source = registries.copy_to_s3(folder, f"{name}/{number}", self.s3)
        created = time.time_ns() // 10**6
        version = {"name": name, "version": number, "creation_timestamp": created}
        self.versions[name].append(version | {"source": source, "status": status, "tags": {}})
        return self.versions[name][-1]["tags"]

    def answer(self, method, route, given):
        """Raises LookupError for what is not there, and ValueError for what is not allowed."""
        name = given.get("name", "").lower()
        version = self.versions[name][int(given["version"]) - 1] if "version" in given else {}
        match method, route:
            case "GET", "model-versions/search":
                return self._search(given)
            case "GET", "model-versions/get":
                tags = [{"key": key, "value": value} for key, value in [*version["tags"].items()]]
                return {"model_version": version | {"tags": tags}}
            case "GET", "model-versions/get-download-uri":
                return {"artifact_uri": version["source"]}
            case "POST", "model-versions/generate-temporary-credentials":
                fields = ("access_key_id", "secret_access_key")
                keys = {field: self.s3[f"AWS_{field.upper()}"] for field in fields}
                return {"credentials": {"aws_temp_credentials": keys}}
            case "GET", "registered-models/get":
                aliases = [{"alias": a, "version": n} for a, n in self.aliases[name].items()]
                return {"registered_model": {"name": name, "aliases": aliases}}
            case "POST", "model-versions/set-tag":
                key, value = given["key"], given["value"]
                if re.search("[.,=/:-]", key) or len(value) > 256 or value != value.strip():
                    raise ValueError(f"The tag {key} is not allowed")
                version["tags"][key] = value
            case "DELETE", "model-versions/delete-tag":
                del version["tags"][given["key"]]
            case "POST", "registered-models/alias":
                self.aliases[name][given["alias"].lower()] = version["version"]
            case "DELETE", "registered-models/alias":
                del self.aliases[name][given["alias"].lower()]
            case _:
                if not route.startswith((".well-known", "registered-models:is-databricks-sdk")):
                    raise LookupError(route)
        return {}

    def _search(self, given):
        if not (named := re.fullmatch(r"name ?= ?'([\w.]+)'", given.get("filter", ""))):
            raise ValueError("The filter must name one model")
        every = self.versions[named[1].lower()]
        start, mixed = int(given.get("page_token", 0)), every[::2] + every[1::2]
        page = [version | {"tags": []} for version in mixed[start : start + _PAGE]]
        token = str(start + _PAGE) if start + _PAGE < len(every) else ""
        return {"model_versions": page, "next_page_token": token}


@contextmanager
def unity_catalog(s3):
    """Yields the catalog, and the variables that lead MLflow to it and to no other host."""
    catalog = Catalog(s3)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path.startswith("/blobs"):
                return self.relay_to_s3()
            url, body = (
                urlsplit(self.path),
                self.rfile.read(int(self.headers["Content-Length"] or 0)),
            )
            given = dict(parse_qsl(url.query)) | json.loads(body or "{}")
            try:
                if url.path.startswith(_PREFIX) and _TOKEN not in str(
                    self.headers["Authorization"]
                ):
                    raise ValueError("The token is wrong")
                route = url.path.removeprefix(_PREFIX).lstrip("/")
                status, answer = 200, catalog.answer(self.command, route, given)
            except LookupError as error:
                status, answer = 404, {"error_code": "NOT_FOUND", "message": repr(error)}
            except ValueError as error:
                status, answer = 400, {"error_code": "BAD_REQUEST", "message": str(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

        do_HEAD = do_POST = do_DELETE = do_GET

        def relay_to_s3(self):
            """MLflow needs the bucket's region, which AWS tells and SeaweedFS does not."""
            url = s3["AWS_ENDPOINT_URL"] + self.path
            answer = relay.request(self.command, url, headers=dict(self.headers))
            self.send_response_only(answer.status_code)
            self.send_header("x-amz-bucket-region", s3["AWS_REGION"])
            for name in {"content-length", "etag"} & set(answer.headers):
                self.send_header(name, answer.headers[name])
            self.end_headers()
            self.wfile.write(answer.content)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, httpx.Client() as relay:
        host = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        variables = registries.boto3_variables(s3) | {
            "MLFLOW_REGISTRY_URI": "databricks-uc",
            "MLFLOW_S3_ENDPOINT_URL": host,
            "DATABRICKS_HOST": host,
            "DATABRICKS_TOKEN": _TOKEN,
            "DATABRICKS_AUTH_TYPE": "pat",
            "DATABRICKS_CONFIG_FILE": os.devnull,
            "AWS_SECRET_ACCESS_KEY": "not the bucket's, which only the catalog gives",
        }
        try:
            yield catalog, variables
        finally:
            server.shutdown()

"""HTTP for the client: errors become exceptions, and what is safe to repeat is repeated."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from certmark.errors import ServiceError

View = TypeVar("View", bound=BaseModel)

_PATIENCE_SECONDS = 60
_PASSING_STATUSES = (None, 502, 503, 504)
# A form takes 1,000 fields of 1 MiB each. This many numbers fit in one.
_ITEMS_PER_FIELD = 20_000


def route(*parts: str) -> str:
    return "/v1/" + "/".join(quote(part, safe="") for part in parts)


def form_fields(values: Mapping[str, Any]) -> dict[str, Any]:
    """Without what is None, and with long lists in a few fields, which the service joins."""
    fields = {name: value for name, value in values.items() if value is not None}
    for name, items in fields.items():
        if name == "feature_names":
            fields[name] = ",".join('"' + item.replace('"', '""') + '"' for item in items)
        elif isinstance(items, list):
            starts = range(0, len(items), _ITEMS_PER_FIELD)
            fields[name] = [",".join(map(str, items[at : at + _ITEMS_PER_FIELD])) for at in starts]
    return fields


class Transport:
    def __init__(self, url: str, api_key: str | None, *, use_proxies: bool) -> None:
        key = (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise ServiceError("bad_api_key", "An API key is one line of ASCII. Copy it again.")
        if not url.lower().startswith(("http://", "https://")):
            raise ServiceError("bad_url", f"The URL {url!r} must start with http:// or https://.")
        self._http = httpx.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(300, connect=10),
            trust_env=use_proxies,
        )
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    @contextmanager
    def stream(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request) as response:
                if not response.is_success:
                    raise _refusal(response)
                self._has_answered = True
                yield response
        except httpx.TransportError as error:
            raise ServiceError(
                "unreachable",
                f"The service at {self._http.base_url.netloc.decode()} cannot be reached "
                f"({error}). Check the URL, and that `certmark serve` is running.",
            ) from error

    def send(self, method: str, path: str, *, repeat: bool = False, **request: Any) -> bytes:
        """With `repeat`, a service that has answered before gets a minute to come back."""
        deadline = time.monotonic() + _PATIENCE_SECONDS * (repeat and self._has_answered)
        while True:
            try:
                with self.stream(method, path, **request) as response:
                    return response.read()
            except ServiceError as error:
                if error.status not in _PASSING_STATUSES or time.monotonic() >= deadline:
                    raise
            time.sleep(0.5)

    def view(self, schema: type[View], method: str, path: str, **request: Any) -> View:
        """Fields that a newer service has added are ignored."""
        try:
            return schema.model_validate_json(self.send(method, path, **request), extra="ignore")
        except ValidationError as error:
            detail = "The answer is not one of certmark's. Check the URL and the two versions."
            raise ServiceError("bad_answer", detail) from error

    def get(self, schema: type[View], path: str, **query: Any) -> View:
        given = {name: value for name, value in query.items() if value is not None}
        return self.view(schema, "GET", path, repeat=True, params=given)

    def save(self, path: str, target: Path, **query: str) -> Path:
        """`target` appears only once it is whole."""
        partial = target.with_name(f".{target.name}.partial")
        try:
            with self.stream("GET", path, params=query) as response, partial.open("wb") as file:
                file.writelines(response.iter_bytes())
            return partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _refusal(response: httpx.Response) -> ServiceError:
    if response.headers.get("content-type") == "application/problem+json":
        response.read()
        problem = response.json()
        return ServiceError(problem["code"], problem["detail"], response.status_code)
    detail = f"The server answered {response.status_code} {response.reason_phrase}. Check the URL."
    return ServiceError("http_error", detail, response.status_code)

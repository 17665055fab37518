"""A suspect that the service queries over HTTP, and the record of those queries."""

import re
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import unquote

from pydantic import AfterValidator, Field, StrictFloat, StrictInt

from certmark_core.schemas.base import Schema, is_unset

Spec = TypeVar("Spec", bound=Schema)

TRANSCRIPT_FILE = "transcript.json"

ServingProtocol = Literal["mlflow", "open_inference"]

_HOST_AND_PREFIX = r"https?://[^/]+(/[\w.~%:-]+)*"
_PATHS: dict[ServingProtocol, str] = {
    "mlflow": "/invocations",
    "open_inference": r"/v2/models/[\w.~%-]+(/versions/[\w.~%-]+)?/infer",
}


def protocol_of(url: str) -> ServingProtocol:
    for protocol, path in _PATHS.items():
        if re.fullmatch(_HOST_AND_PREFIX + path, url):
            return protocol
    raise ValueError(
        "give an http or https URL that ends in /invocations, as MLflow's does, or in "
        "/v2/models/NAME/infer, as KServe's and Triton's do"
    )


def _checked_url(url: str) -> str:
    if not re.fullmatch("[!-~]+", url) or re.search(r"[@?#\\]", url):
        raise ValueError(
            "the URL is signed and shown, so it may hold no user, password, query or space; the "
            "operator gives credentials in CERTMARK_ENDPOINT_HEADERS"
        )
    if {".", ".."} & set(unquote(url).split("/")):
        raise ValueError("the URL is signed and shown, so no part of its path may be . or ..")
    protocol_of(url)
    return url


EndpointUrl = Annotated[
    Annotated[str, Field(max_length=2000), AfterValidator(_checked_url)] | None,
    Field(
        exclude_if=is_unset,
        description="In place of `model`: the suspect's URL. The operator must allow its host.",
    ),
]


def has_one_suspect(spec: Spec) -> Spec:
    """A validator for a job that takes a `model` or an `endpoint`."""
    if (dict(spec)["model"] is None) == (dict(spec)["endpoint"] is None):
        raise ValueError("give the suspect in one way: `model` or `endpoint`")
    return spec


# What a server said of one input: a class's number, a single score, or a score for each class.
Output = StrictInt | StrictFloat | tuple[float, ...]


class Exchange(Schema):
    """One request that was answered. The digests are those of the two bodies."""

    at: datetime
    request_sha256: str
    reply_sha256: str
    outputs: tuple[Output, ...]


class Transcript(Schema):
    """The exchanges that a test rests on, in order."""

    exchanges: tuple[Exchange, ...]

    @property
    def outputs(self) -> list[Output]:
        return [output for exchange in self.exchanges for output in exchange.outputs]


class Queried(Schema):
    """What evidence signs of an endpoint. `sent_as` says how the inputs were prepared."""

    url: str
    protocol: ServingProtocol
    first_at: datetime
    last_at: datetime
    requests: int
    transcript_sha256: str
    sent_as: dict[str, Any]


OptionalQueried = Annotated[Queried | None, Field(exclude_if=is_unset)]

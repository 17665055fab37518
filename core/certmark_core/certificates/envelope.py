"""DSSE envelopes around in-toto statements, signed with Ed25519."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    PublicFormat,
    load_pem_public_key,
)
from pydantic import BaseModel, Field, ValidationError

from certmark_core.schemas.base import Schema
from certmark_core.schemas.errors import InputError
from certmark_core.schemas.statement import Statement

P = TypeVar("P", bound=BaseModel)

_PAYLOAD_TYPE: Literal["application/vnd.in-toto+json"] = "application/vnd.in-toto+json"
_PEM_BLOCK = re.compile(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)


class CheckError(ValueError):
    """A signed statement that does not hold up. The message says what is wrong with it."""


class _Signature(Schema):
    keyid: str
    sig: str


class _Envelope(Schema):
    payload_type: Literal["application/vnd.in-toto+json"] = Field(alias="payloadType")
    payload: str
    signatures: tuple[_Signature, ...]


def key_id(key: Ed25519PublicKey) -> str:
    der = key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode()


def read_public_keys(pem: bytes) -> list[Ed25519PublicKey]:
    """Every key in a PEM file."""
    try:
        keys = [load_pem_public_key(block) for block in _PEM_BLOCK.findall(pem)]
    except (ValueError, UnsupportedAlgorithm):
        keys = []
    ours = [key for key in keys if isinstance(key, Ed25519PublicKey)]
    if not ours:
        raise InputError(
            "bad_public_key",
            "The key file holds no Ed25519 public key in PEM form.",
            "Save the service's keys with `certmark public-key`.",
        )
    return ours


def read_pems(pems: Iterable[str]) -> list[Ed25519PublicKey]:
    return [key for pem in pems for key in read_public_keys(pem.encode())]


def _signed_bytes(payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    kind = _PAYLOAD_TYPE.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def _decoded(text: str) -> bytes:
    data = base64.b64decode(text, validate=True)
    # The last character has spare bits. Without this, changing it could go unnoticed.
    if base64.b64encode(data).decode() != text:
        raise ValueError("not canonical base64")
    return data


def sign(statement: Statement, key: Ed25519PrivateKey) -> bytes:
    payload = statement.model_dump_json(by_alias=True).encode()
    signature = _Signature(
        keyid=key_id(key.public_key()),
        sig=base64.b64encode(key.sign(_signed_bytes(payload))).decode(),
    )
    envelope = _Envelope(
        payloadType=_PAYLOAD_TYPE,
        payload=base64.b64encode(payload).decode(),
        signatures=(signature,),
    )
    return envelope.model_dump_json(by_alias=True).encode()


def _parse(envelope: bytes) -> tuple[bytes, dict[str, bytes]]:
    try:
        parsed = _Envelope.model_validate_json(envelope)
        signatures = {each.keyid: _decoded(each.sig) for each in parsed.signatures}
        return _decoded(parsed.payload), signatures
    except ValueError as error:
        raise CheckError("The file is damaged, or is not a signed envelope.") from error


def _statement(payload: bytes) -> Statement:
    try:
        return Statement.model_validate_json(payload)
    except ValidationError as error:
        raise CheckError("The envelope does not hold an in-toto statement.") from error


def signers(envelope: bytes) -> set[str]:
    """The ids of the keys that the envelope says have signed it."""
    return set(_parse(envelope)[1])


def verify(envelope: bytes, keys: Iterable[Ed25519PublicKey]) -> Statement:
    """The statement, if one of `keys` signed it."""
    payload, signatures = _parse(envelope)
    known = {key_id(key): key for key in keys if key_id(key) in signatures}
    if not known:
        raise CheckError("It was not signed by any of the given keys.")
    for signer, key in known.items():
        with suppress(InvalidSignature):
            key.verify(signatures[signer], _signed_bytes(payload))
            return _statement(payload)
    raise CheckError("The signature does not match: the envelope was changed after signing.")


def read_unverified(envelope: bytes) -> Statement:
    """The statement of an envelope from the service's own database."""
    return _statement(_parse(envelope)[0])


def parse(schema: type[P], predicate: Mapping[str, Any]) -> P:
    try:
        return schema.model_validate(predicate)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise CheckError(
            f"Its field {where!r} is not valid ({first['msg']}); if a newer certmark issued it, "
            "upgrade this one."
        ) from error


def expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise CheckError(otherwise)

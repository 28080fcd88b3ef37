"""Credentials from a Prefect block, put in the environment for fsspec and the worker."""

from __future__ import annotations

import contextlib
import copy
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import fsspec
import fsspec.config
from prefect import get_client
from prefect.exceptions import ObjectNotFound

from ...configs.errors import UserError

_FIELDS = {
    "aws_access_key_id": "AWS_ACCESS_KEY_ID",
    "aws_secret_access_key": "AWS_SECRET_ACCESS_KEY",
    "aws_session_token": "AWS_SESSION_TOKEN",
    "minio_root_user": "AWS_ACCESS_KEY_ID",
    "minio_root_password": "AWS_SECRET_ACCESS_KEY",
    "region_name": "AWS_DEFAULT_REGION",
    "profile_name": "AWS_PROFILE",
    "endpoint_url": "AWS_ENDPOINT_URL",
}
_PREFIXES = ("AWS_", "AZURE_", "FSSPEC_", "GOOGLE_", "HF_TOKEN")


def _variables(data: dict[str, Any]) -> dict[str, str]:
    if "value" not in data:
        fields = {**data, **(data.get("aws_client_parameters") or {})}
        return {variable: str(fields[name]) for name, variable in _FIELDS.items() if fields.get(name)}
    try:
        secret = json.loads(data["value"]) if isinstance(data["value"], str) else data["value"]
        return {
            name: value if isinstance(value, str) else json.dumps(value)  # as fsspec reads FSSPEC_S3={...}
            for name, value in secret.items()
            if name.startswith(_PREFIXES)
        }
    except (ValueError, AttributeError):
        return {}


def _read_block(slug: str) -> dict[str, str]:
    """The block is read as data, so the package that defines its type need not be installed."""
    kind, _, name = slug.partition("/")
    with get_client(sync_client=True) as client:
        try:
            document = client.read_block_document_by_name(name, kind, include_secrets=True)
        except ObjectNotFound:
            raise UserError(
                f"credentials: Prefect has no block {slug}. `prefect block ls` lists them."
            ) from None
    if not (variables := _variables(document.data)):
        raise UserError(
            f"credentials: {slug} holds none that can be used. Give an aws-credentials block, or a secret "
            'whose value is an object such as {"AWS_ACCESS_KEY_ID": "..."}.'
        )
    return variables


def _switch_to(variables: Mapping[str, str | None], conf: dict[str, Any]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    fsspec.config.conf.clear()
    fsspec.config.conf.update(conf)
    for system in fsspec.registry.values():  # an instance keeps the credentials that it first found
        system.clear_instance_cache()


@contextlib.contextmanager
def block_credentials(slug: str | None) -> Iterator[None]:
    """Within this, the block's variables are in force in this process and in those that it starts."""
    if not slug:
        yield
        return
    variables = _read_block(slug)
    # A session token from the environment belongs to other keys.
    changes = {"AWS_SESSION_TOKEN": None, **variables} if "AWS_ACCESS_KEY_ID" in variables else variables
    earlier = {name: os.environ.get(name) for name in changes}, dict(fsspec.config.conf)
    conf = {protocol: copy.copy(options) for protocol, options in fsspec.config.conf.items()}
    fsspec.config.set_conf_env(conf, variables)  # fsspec reads the environment only as it is imported
    _switch_to(changes, conf)
    try:
        yield
    finally:
        _switch_to(*earlier)

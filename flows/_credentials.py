"""Credentials from a Prefect block, put in the environment for fsspec and the child process."""

from __future__ import annotations

import json
import os
from typing import Any

from prefect import get_client
from prefect.exceptions import ObjectNotFound

from ..configs.errors import UserError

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
        return {name: str(value) for name, value in secret.items() if name.startswith(_PREFIXES)}
    except (ValueError, AttributeError):
        return {}


def apply_credentials(slug: str) -> None:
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
    os.environ.update(variables)

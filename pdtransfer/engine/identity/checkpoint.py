"""A model's weights where they lie, in files or in S3, and their digest.

A digest follows the tensors, however they are dealt to files and wherever those lie.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from hashlib import sha256
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from pdtransfer.engine.identity.digests import (
    UNREADABLE,
    Stamp,
    joined,
    remembered_digests,
    tensors_in,
)

log = logging.getLogger("pdtransfer.engine")

_STORE_TIMEOUT_S = 5


class Checkpoint(NamedTuple):
    """A model's weights as they lay at one moment. Two are equal only if nothing has changed."""

    files: dict[Path, Stamp]
    # Each object in S3 is described by its name, checksum, size and time.
    objects: list[str]

    @classmethod
    def of_files(cls, files: Iterable[Path]) -> Checkpoint | None:
        stamps = {file: Stamp.of(file) for file in files}
        return cls(files=stamps, objects=[]) if stamps else None

    @classmethod
    def in_s3(cls, url: str) -> Checkpoint | None:
        objects = _objects_in(url)
        return cls(files={}, objects=objects) if objects else None

    def tensor_names(self) -> set[str]:
        return {tensor.name for file in self.files for tensor in tensors_in(file)}

    def digest(self) -> str | None:
        """Return None if the weights cannot be read, or if they change meanwhile."""
        if self.objects:
            return joined(sha256(each.encode()).digest() for each in self.objects)
        try:
            digest = joined(each for file in self.files for each in remembered_digests(file))
            is_unchanged = all(Stamp.of(file) == stamp for file, stamp in self.files.items())
        except UNREADABLE:
            return None
        return digest if is_unchanged else None

    def has_overwritten(self, earlier: Checkpoint) -> bool:
        """A download adds files, or another revision's folder, but leaves the old ones alone."""
        if earlier.objects:
            return earlier != self
        folders = {file.parent for file in earlier.files}
        is_same_folder = any(file.parent in folders for file in self.files)
        return is_same_folder and not earlier.files.items() <= self.files.items()


def _objects_in(url: str) -> list[str]:
    """List a checkpoint in S3. The engine's loader brings boto3, and reads the same settings."""
    bucket, _, prefix = url[len("s3://") :].partition("/")
    prefix = f"{prefix.strip('/')}/".lstrip("/")
    try:
        config = import_module("botocore.config").Config(
            connect_timeout=_STORE_TIMEOUT_S,
            read_timeout=_STORE_TIMEOUT_S,
            retries={"total_max_attempts": 3},
        )
        client = import_module("boto3").client("s3", config=config)
        pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
        return [
            f"{x['Key'].removeprefix(prefix)} {x['ETag']} {x['Size']} {x['LastModified']}"
            for page in pages
            for x in page.get("Contents", ())
            if x["Key"].endswith(".safetensors")
        ]
    except Exception as error:  # boto3's errors have no other base in common.
        log.info("the checksums of %s cannot be listed: %s", url, error)
        return []

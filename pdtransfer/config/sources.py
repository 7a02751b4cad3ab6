"""Read settings from a YAML file and from the environment."""

from __future__ import annotations

import codecs
import os
import re
import textwrap
import unicodedata
from pathlib import Path
from typing import Any

import yaml

from pdtransfer.config import keys
from pdtransfer.config.keys import Entry
from pdtransfer.errors import ConfigError

PREFIXES = ("LMCACHE_", "PDTRANSFER_")  # The later one wins.
_MAX_FILE_BYTES = 1 << 20
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://\S+:\d+")  # what Kubernetes puts in NAME_PORT

# What word processors, chat programs and web pages do to text that is pasted from them.
_PLAIN = str.maketrans(
    {"\t": " "}
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u200b\ufeff\x1a", "")
)


def read_text(path: str | os.PathLike[str]) -> str:
    """A small text file, in whichever encoding an editor saved it."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{path}: over 1 MiB, which is too large for a file of settings")
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    else:
        encoding = "utf-8-sig"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return re.sub(r"\r+\n?", "\n", text)


def read_yaml(path: str | os.PathLike[str]) -> list[Entry]:
    """The top-level settings of a file. Scalars stay text, since YAML 1.1 would read the port
    07300 as octal and the secret 1e5 as a number."""
    text = unicodedata.normalize("NFKC", read_text(path)).translate(_PLAIN)
    text = textwrap.dedent(re.sub(r"(?m)^ *```\w* *$", "", text))
    text = re.sub(r"(?m)^([A-Za-z_][\w-]*) *(?:=|:(?=\S))", r"\1: ", text)
    entries: list[Entry] = []
    try:
        for document in yaml.compose_all(text, yaml.SafeLoader):
            if document.tag.endswith(":null"):
                continue
            if not isinstance(document, yaml.MappingNode):
                raise ConfigError(f"{path}: expected lines of `key: value`")
            entries += _entries(document, str(path))
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold the secret.
        mark = error.problem_mark
        problem = re.sub(r"(alias|handle|tag) '.*", r"\1", error.problem or "")
        raise ConfigError(
            f"{path}:{mark.line + 1 if mark else 1}: not valid YAML ({problem}); write one "
            "`key: value` a line, all indented alike, and quote values that hold punctuation"
        ) from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"{path}: not a YAML text file of settings") from None
    return entries


def _entries(mapping: yaml.MappingNode, path: str) -> list[Entry]:
    own: list[Entry] = []
    merged: dict[str, Entry] = {}
    for key, node in mapping.value:
        origin = f"{path}:{key.start_mark.line + 1}"
        if key.value == "<<":
            for parent in node.value if isinstance(node, yaml.SequenceNode) else [node]:
                if isinstance(parent, yaml.MappingNode):
                    merged = {entry.key: entry for entry in _entries(parent, path)} | merged
            continue
        if isinstance(node, yaml.MappingNode):
            _warn_if_nested(key.value, node, origin)
        own.append(Entry(str(key.value), _value(node), origin))
    written = {entry.key for entry in own}
    return own + [entry for entry in merged.values() if entry.key not in written]


def _warn_if_nested(parent: str, node: yaml.MappingNode, origin: str) -> None:
    for key, _ in node.value:
        if keys.spelling(key.value) in ("pd_role", "nixl_role", "pd_secret", "pd_secret_file"):
            keys.logger.warning(
                "%s: %s is indented under %s, where it is not read", origin, key.value, parent
            )


def _value(node: yaml.Node, depth: int = 0) -> Any:
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    if isinstance(node, yaml.SequenceNode) and depth == 0:
        return [_value(item, 1) for item in node.value]
    return {}  # No setting of ours nests, and every parser refuses this.


def default_path() -> str | None:
    paths = (os.environ.get(f"{prefix}CONFIG_FILE") for prefix in reversed(PREFIXES))
    return next(filter(None, paths), None)


def read_environment(prefix: str) -> list[Entry]:
    entries = []
    for variable, value in os.environ.items():
        if not variable.startswith(prefix) or not value.strip():
            continue
        key = variable.removeprefix(prefix).lower()
        if _SERVICE_LINK.fullmatch(value) and key.endswith("port"):
            keys.logger.warning(
                "$%s is ignored: Kubernetes set it for a service of that name. Rename the "
                "service, or give the pod enableServiceLinks: false",
                variable,
            )
        elif keys.is_known(key):
            entries.append(Entry(key, value, f"${variable}"))
        elif key.startswith("pd_"):
            # Not an error: Kubernetes makes such variables from the names of services.
            keys.logger.warning("$%s is not a setting; %s", variable, keys.suggestion(key))
    return entries

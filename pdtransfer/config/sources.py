"""Read settings from a YAML file and from the environment."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterator
from typing import Any

import yaml

from pdtransfer.config import keys, pasted, values
from pdtransfer.config.keys import Entry
from pdtransfer.errors import ConfigError

PREFIXES = ("LMCACHE_", "PDTRANSFER_")  # The later one wins.
_MAX_FILE_BYTES = 1 << 20
# Kubernetes puts such a value in NAME_PORT.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://\S+:\d+")
# YAML would read such a secret as a tag, a comment or an anchor.
_YAML_SIGN = re.compile(r"(?mi)^ *pd[_-]secret: +[!#&]\S+ *$")


def read_text(path: str | os.PathLike[str]) -> str:
    """A small text file, in whichever encoding an editor saved it."""
    try:
        with values.expanded(path).open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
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
    """The settings of a file. Scalars stay text, since YAML 1.1 would read the port 07300 as
    octal and the secret 1e5 as a number."""
    text = pasted.mend(read_text(path))
    if lost := _YAML_SIGN.search(text):
        line = text.count("\n", 0, lost.start()) + 1
        raise ConfigError(f"{path}:{line}: pd_secret begins with one of YAML's signs; quote it")
    entries: list[Entry] = []
    for document in _documents(text, str(path)):
        if not isinstance(document, yaml.MappingNode):
            raise ConfigError(f"{path}: expected lines of `key: value`")
        entries += _entries(document, str(path), frozenset())
        _check_unread(document, entries, str(path))
    return entries


def _documents(text: str, path: str) -> list[yaml.Node]:
    try:
        documents = yaml.compose_all(text, yaml.SafeLoader)
        return [document for document in documents if not document.tag.endswith(":null")]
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
    except (ValueError, OverflowError):
        raise ConfigError(
            f"{path}: a backslash in double quotes begins an escape that is no character; put "
            "that value in single quotes"
        ) from None


def _entries(mapping: yaml.MappingNode, path: str, within: frozenset[yaml.Node]) -> list[Entry]:
    """`within` has the mappings that led to this one, since an alias can lead back to them."""
    if mapping in within:
        raise ConfigError(f"{path}:{mapping.start_mark.line + 1}: this mapping contains itself")
    within |= {mapping}
    own: list[Entry] = []
    merged: dict[str, Entry] = {}
    extra: list[Entry] = []
    for key, node in mapping.value:
        if key.value == "<<":
            parents = node.value if isinstance(node, yaml.SequenceNode) else [node]
            for parent in parents:
                if isinstance(parent, yaml.MappingNode):
                    inherited = _entries(parent, path, within)
                    merged = {entry.key: entry for entry in inherited} | merged
        elif key.value == "extra_config" and isinstance(node, yaml.MappingNode):
            # This is where LMCache's files keep the keys that LMCache does not know.
            extra += [x for x in _entries(node, path, within) if x.key.startswith("pd_")]
        else:
            own.append(Entry(str(key.value), _value(node), f"{path}:{key.start_mark.line + 1}"))
    return _with_defaults(extra, _with_defaults(own, list(merged.values())))


def _with_defaults(entries: list[Entry], defaults: list[Entry]) -> list[Entry]:
    written = {entry.key for entry in entries}
    return [entry for entry in defaults if entry.key not in written] + entries


def _check_unread(document: yaml.Node, entries: list[Entry], path: str) -> None:
    """Speak up about a setting that is indented where nothing reads it."""
    read = {keys.spelling(entry.key) for entry in entries}
    for key in _keys_within(document, set()):
        name = keys.spelling(key.value)
        problem = f"{path}:{key.start_mark.line + 1}: {name} is indented where it is not read"
        if name in keys.SAFEGUARDS and name not in read:
            raise ConfigError(f"{problem}; begin its line where the other settings begin")
        if name in ("pd_role", "nixl_role") and name not in read:
            keys.logger.warning("%s", problem)


def _keys_within(node: yaml.Node, seen: set[yaml.Node]) -> Iterator[yaml.ScalarNode]:
    if node in seen or isinstance(node, yaml.ScalarNode):
        return
    seen.add(node)
    pairs = node.value if isinstance(node, yaml.MappingNode) else [(None, x) for x in node.value]
    for key, child in pairs:
        if isinstance(key, yaml.ScalarNode):
            yield key
        yield from _keys_within(child, seen)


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
        elif meant := keys.safeguard_like(key):
            raise ConfigError(
                f"${variable} is not a setting; did you mean {prefix}{meant.upper()}?"
            )
        elif key.startswith("pd_"):
            # Not an error: Kubernetes makes such variables from the names of services.
            keys.logger.warning("$%s is not a setting; %s", variable, keys.suggestion(key))
    return entries

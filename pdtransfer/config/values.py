"""One parser for each kind of value. Each takes text or a Python value, and accepts its own
result. A ValueError says what was expected; the caller adds the key and the file."""

from __future__ import annotations

import ipaddress
import math
import os
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

GIB = 1 << 30

_BYTES_IN = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _letter in enumerate("kmgt", start=1):
    _BYTES_IN |= {_letter: 1000**_power, f"{_letter}b": 1000**_power}
    _BYTES_IN |= {f"{_letter}i": 1024**_power, f"{_letter}ib": 1024**_power}
_SECONDS_IN = {"": 1.0, "ms": 1e-3, "s": 1.0, "sec": 1.0, "seconds": 1.0}
_SECONDS_IN |= {"m": 60.0, "min": 60.0, "h": 3600.0}
_TRUTH = dict.fromkeys(("true", "yes", "on", "y", "1"), True)
_TRUTH |= dict.fromkeys(("false", "no", "off", "n", "0"), False)


def _quantity(value: Any, expected: str) -> tuple[Decimal, str]:
    """Split `1.5 GiB` into its number and its lower-case unit."""
    match = re.fullmatch(r"\+?([\d.][\d.,_ ']*(?:e[+-]?\d{1,2})?) *([a-z]*)", _word(value))
    if isinstance(value, bool) or not match:
        raise ValueError(f"write {expected}")
    digits = match[1].strip()
    unit = match[2]
    if re.fullmatch(r"[1-9]\d{0,2}([, ']\d{3})+(\.\d+)?", digits):
        if unit and re.fullmatch(r"\d+,\d+", digits):
            raise ValueError("the comma could mark decimals or thousands; use a point, or no mark")
        digits = re.sub("[, ']", "", digits)
    try:
        return Decimal(digits), unit
    except InvalidOperation:
        raise ValueError(f"write {expected}") from None


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _items(value: Any) -> list[str]:
    """The members of a list, or of a list that was typed as one string."""
    if isinstance(value, list | tuple | range):
        return [item for member in value for item in _items(member)]
    typed = str(value).strip()
    if typed[:1] + typed[-1:] in ("[]", "()"):
        typed = typed[1:-1]
    return [item.strip("'\"") for item in re.split(r"[,;\s]+", typed) if item.strip("'\"")]


def text(value: Any) -> str:
    if not isinstance(value, str | int | os.PathLike) or not str(value).strip():
        raise ValueError("write one piece of text")
    if re.search("[\0\ud800-\udfff]", str(value)):
        raise ValueError("it holds what is no character; if that is an escape, use single quotes")
    return str(value).strip()


def name(value: Any) -> str:
    """Text in which case means nothing."""
    return text(value).lower()


def boolean(value: Any) -> bool:
    if _word(value) not in _TRUTH:
        raise ValueError("write true or false")
    return _TRUTH[_word(value)]


def switch(value: Any) -> str:
    """auto, on or off. YAML reads the last two as booleans."""
    word = _word(value)
    if word != "auto" and word not in _TRUTH:
        raise ValueError("write auto, on or off")
    return word if word == "auto" else "on" if _TRUTH[word] else "off"


def choice(*options: str, **synonyms: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        word = synonyms.get(_word(value), _word(value))
        if word not in options:
            raise ValueError(f"write one of: {', '.join(options)}")
        return word

    return parse


def whole(least: int, most: int = 1 << 31) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        expected = f"a whole number from {least} to {most}"
        number, unit = _quantity(value, expected)
        if unit or number != int(number) or not least <= number <= most:
            raise ValueError(f"write {expected}")
        return int(number)

    return parse


def size_bytes(value: Any) -> int:
    expected = "a positive size such as 2GiB, 1e9 or 1073741824"
    number, unit = _quantity(value, expected)
    if unit not in _BYTES_IN or (not unit and number != int(number)):
        raise ValueError(f"write {expected}")
    size = int(number * _BYTES_IN[unit])
    if size < 1:
        raise ValueError(f"write {expected}")
    return size


def size_gib(value: Any) -> float:
    expected = "a number of GiB, or a size such as 512MiB"
    number, unit = _quantity(value, expected)
    if unit not in _BYTES_IN:
        raise ValueError(f"write {expected}")
    return float(number * _BYTES_IN[unit] / GIB) if unit else float(number)


def is_infinite(value: Any) -> bool:
    return _word(value).lstrip("+.") in ("inf", "infinity", "infinite")


def seconds(value: Any) -> float:
    expected = "a finite, positive number of seconds"
    number, unit = _quantity(value, expected)
    if unit not in _SECONDS_IN or not 0 < float(number) < math.inf:
        raise ValueError(f"write {expected}")
    return float(number) * _SECONDS_IN[unit]


port = whole(1, 65535)


def ports(value: Any) -> tuple[int, ...]:
    if isinstance(value, str) and re.fullmatch(r"\d{1,2}[, ]\d{3}", value.strip()):
        raise ValueError("this could be one port or two; write 7300, or a list as [7300, 7301]")
    one = whole(0, 65535)
    found: list[int] = []
    try:
        for item in _items(value):
            first, dash, last = item.partition("-")
            span = range(one(first), one(last if dash else first) + 1)
            if not span:
                raise ValueError
            found += span
    except ValueError:
        raise ValueError(
            "write a port up to 65535 for each rank, as 7300, [7300, 7301] or 7300-7303"
        ) from None
    return tuple(found)


def host(value: Any) -> str:
    if isinstance(value, list) and len(value) == 1:  # YAML reads [fd00::1] as a list.
        value = value[0]
    name = text(value).removeprefix("[").removesuffix("]")
    if name == "*":
        return "0.0.0.0"
    try:
        return str(ipaddress.ip_address(name))
    except ValueError:
        if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII) or re.fullmatch(r"[\d.]+", name):
            raise ValueError("write a host name or an IP address, with no scheme or port") from None
    return name.lower()


def peers(value: Any) -> tuple[str, ...]:
    """Hosts, host:port pairs and CIDR ranges."""
    if isinstance(value, str) and re.fullmatch(r"\[[0-9a-fA-F:]*:[0-9a-fA-F:]*\]", value):
        value = value[1:-1]
    found = []
    for item in _items(value):
        pair = re.fullmatch(r"(\[.+\]|[^:]+):(\d+)", item)
        try:
            if "/" in item:
                found.append(str(ipaddress.ip_network(item, strict=False)))
            elif pair:
                name = host(pair[1])
                found.append(
                    f"[{name}]:{port(pair[2])}" if ":" in name else f"{name}:{port(pair[2])}"
                )
            else:
                found.append(host(item))
        except ValueError:
            raise ValueError(f"{item!r} is not a host, a host:port or a CIDR range") from None
    return tuple(found)


def device(value: Any) -> str:
    if not re.fullmatch(r"cpu|(cuda|xpu|hpu|npu)(:\d+)?", _word(value)):
        raise ValueError("write cuda or cpu, or leave the key out to use the KV cache's device")
    return _word(value)


def backends(value: Any) -> tuple[str, ...]:
    names = tuple(item.upper() for item in _items(value))
    if not names or not all(re.fullmatch(r"\w+", name) for name in names):
        raise ValueError("write a list of NIXL back ends, such as [UCX]")
    return names


def expanded(path: str | os.PathLike[str]) -> Path:
    """The path, with a home folder in place of ~ or ~name."""
    try:
        return Path(path).expanduser()
    except RuntimeError:
        raise ValueError(f"{Path(path).parts[0]} is no user's home; write the whole path") from None


def folder(value: Any) -> str:
    """A path, bare or after `file:`. As in LMCache, `file://cache/` is relative."""
    path = re.sub(r"^file:(//)?", "", text(value), flags=re.IGNORECASE)
    if not path or "://" in path:
        raise ValueError("write a local folder, as /cache or file:///cache")
    return str(expanded(path))


def folders(value: Any) -> str:
    """One for each drive: a list, or paths with commas between them, which is the normal form."""
    if isinstance(value, (list, tuple)):
        listed = [folder(each) for each in value or [""]]
        joined = ",".join(listed)
        if any("," in each for each in listed) and not os.path.isdir(joined):
            raise ValueError("a comma in a folder's name would be read as two folders; rename it")
        return joined
    if "://" not in (whole := text(value)).partition(",")[2] and os.path.isdir(folder(whole)):
        return folder(whole)
    return folders([each for each in whole.split(",") if each.strip()])

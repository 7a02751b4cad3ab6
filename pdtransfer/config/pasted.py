"""Mends the punctuation of YAML that was pasted from a word processor, a chat or a web page.

Only what stands around a value is changed. Within one, every character may belong to a path or a
secret.
"""

from __future__ import annotations

import re
import textwrap
import unicodedata

_INVISIBLE = "\u200b\ufeff\x1a"
_GAP = rf"(?:[^\S\n]|[{_INVISIBLE}])"
_COLON = "[:\uff1a]"
_KEY = rf"[\w<][\w<. {_INVISIBLE}-]*"
_DOUBLE = '"\u201c\u201d\u201e'
_SINGLE = "'\u2018\u2019"

# What comes before a value: a list's dash, or a key. An outermost key needs no space after it.
_HEAD = re.compile(
    rf" *-{_GAP}+"
    rf"|(?P<outer>{_KEY}){_GAP}*(?:{_COLON}|=){_GAP}*"
    rf"| +{_KEY}{_GAP}*{_COLON}(?:{_GAP}+|$)"
    r"| *"
)
_PLAIN_END = re.compile(rf"(?<!{_GAP}){_GAP}+(?=#|$)")
_QUOTE_ENDS = rf"(?={_GAP}*(?:$|[,:#\]}}]))"
_FLOW_TOKEN = re.compile(
    r"""(?P<straight>"(?:\\.|[^"\\])*"|'(?:''|[^'])*'|#.*)"""
    rf"|[{_DOUBLE}](?P<double>.*?)[{_DOUBLE}]{_QUOTE_ENDS}"
    rf"|[{_SINGLE}](?P<single>.*?)[{_SINGLE}]{_QUOTE_ENDS}"
    rf"|(?P<gap>{_GAP}+)"
    rf"|[^,:\[\]{{}}](?:(?!{_GAP}+(?:$|[,#\]}}]))[^,\[\]{{}}])*"
)


def mend(text: str) -> str:
    """The same lines, with YAML's own quotes, colons and spaces, and with no code fence."""
    text = re.sub(rf"(?m)^{_GAP}+", lambda gap: _spaces(gap[0]), text)
    text = re.sub(rf"(?m)^ *```\w*{_GAP}*$", "", text)
    return "\n".join(map(_mend_line, textwrap.dedent(text).split("\n")))


def plain(text: str) -> str:
    """A key, a number or a word in its ordinary characters, as 7300 for its full-width form."""
    return re.sub(f"[{_INVISIBLE}]", "", unicodedata.normalize("NFKC", text)).replace("\t", " ")


def _mend_line(line: str) -> str:
    head = _HEAD.match(line)
    assert head is not None
    start = f"{plain(head['outer']).rstrip()}: " if head["outer"] else plain(head[0])
    value = line[head.end() :]
    if value.startswith(("[", "{", *_DOUBLE, *_SINGLE)):
        return start + _FLOW_TOKEN.sub(_mend_token, value)
    return start + _PLAIN_END.sub(" ", value)


def _mend_token(token: re.Match[str]) -> str:
    if token["double"] is not None:
        return f'"{token["double"]}"'
    if token["single"] is not None:
        return f"'{token['single']}'"
    return " " if token["gap"] else token[0]


def _spaces(gap: str) -> str:
    return " " * len(plain(gap))

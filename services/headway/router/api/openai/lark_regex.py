"""Rewrites a Lark grammar that has no recursion as one regular expression.

A JSON schema can hold a string to a regular expression, but not to a grammar.
"""

import json
import re

MAX_CHARACTERS = 128 << 10  # Of a grammar, and of all its rules once they are written out.
MAX_DEPTH = 64

_COMMON = {  # What `%import common` offers.
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+",
    "FLOAT": r"[0-9]+[eE][+-]?[0-9]+|([0-9]+\.[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    "NUMBER": r"([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    "SIGNED_NUMBER": r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
}
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?P<skipped> \s+ | (?://|\#).* | ->[ ]*\w+ )
    | %import[ ]+common(?: \.\w+[ ]*->[ ]*\w+ | \.\w+ | [ ]*\([\w ,]*\) ) (?P<imported>)
    | (?P<ignored> %ignore )
    | [?!]?(?P<defined> \w++ )(?:\.-?\d+)?[ ]*:
    | (?P<name> \w+ )
    | (?P<range> {_STRING}[ ]*\.\.[ ]*{_STRING} )
    | (?P<string> {_STRING}i? )
    | (?P<regex> /(?:[^/\\\n]|\\.)++/[is]* )
    | (?P<count> ~[ ]*\d+(?:\.\.\d+)? | \{{\d+(?:,\d*)?\}} )
    | (?P<operator> [][()|?*+] )
    | (?P<unknown> \S{{1,32}} )""",
    re.VERBOSE,
)
_BRACKETS = {"(": "(?:", "[": "(?:", "]": ")?"}
_IGNORED = "%IGNORE"


def lark_to_regex(grammar: str) -> str:
    """Raises ValueError with the cause."""
    if len(grammar) > MAX_CHARACTERS:
        raise ValueError(f"it has over {MAX_CHARACTERS} characters")
    rules = _Rules(grammar)
    return f"(?:{rules.regex('start', ())}){rules.gap}"


class _Rules:
    def __init__(self, grammar: str) -> None:
        self._tokens: dict[str, list[tuple[str, str]]] = {}
        self._written: dict[str, str] = {}
        self._size = 0
        rule: list[tuple[str, str]] = []
        for match in _TOKEN.finditer(grammar):
            kind = match.lastgroup or ""
            if kind == "defined":
                rule = self._tokens[match[kind]] = []
            elif kind == "ignored":
                rule = self._tokens.setdefault(_IGNORED, [])
                rule += [("operator", "|")] if rule else []
            elif kind == "imported":
                self._import(match[0])
            elif kind == "unknown":
                raise ValueError(f"{match[0]!r} is not supported")
            elif kind != "skipped":
                rule.append((kind, match[0]))
        self.gap = ""  # What may stand between terminals.
        if _IGNORED in self._tokens:
            self.gap = f"(?:{self.regex(_IGNORED, ())})*"

    def regex(self, name: str, within: tuple[str, ...]) -> str:
        if name in self._written:
            return self._written[name]
        if name not in self._tokens:
            raise ValueError(f"{name[:64]!r} is not defined")
        if name in within:
            raise ValueError(f"the rule {name[:64]!r} is recursive, which is not supported")
        if len(within) > MAX_DEPTH:
            raise ValueError(f"its rules are nested more than {MAX_DEPTH} deep")
        pieces = []
        for kind, text in self._tokens[name]:
            if kind == "operator":
                piece = _BRACKETS.get(text, text)
            elif kind == "count":
                piece = "{" + text.strip("~ {}").replace("..", ",") + "}"
            else:
                inner = self.regex(text, (*within, name)) if kind == "name" else _atom(kind, text)
                is_terminal = not name.isupper() and (kind != "name" or text.isupper())
                piece = f"(?:{self.gap}(?:{inner}))" if is_terminal and self.gap else f"(?:{inner})"
            self._size += len(piece)
            if self._size > MAX_CHARACTERS:
                raise ValueError(f"written out, it has over {MAX_CHARACTERS} characters")
            pieces.append(piece)
        self._written[name] = "".join(pieces)
        return self._written[name]

    def _import(self, statement: str) -> None:
        names = re.findall(r"\w+", statement)[2:]
        for name in names[:1] if "->" in statement else names:
            if name not in _COMMON:
                raise ValueError(f"common.{name[:64]} is not supported")
            self._written[names[-1] if "->" in statement else name] = _COMMON[name]


def _atom(kind: str, text: str) -> str:
    if kind == "regex":
        pattern, _, flags = text[1:].rpartition("/")
        return f"(?{flags}:{pattern})" if flags else pattern
    literals = [_escaped(json.loads(one, strict=False)) for one in re.findall(_STRING, text)]
    if kind == "range":
        return f"[{'-'.join(literals)}]"
    return f"(?i:{literals[0]})" if text.endswith("i") else literals[0]


def _escaped(text: str) -> str:
    """Python's `re.escape` escapes spaces too."""
    return re.sub(r"[][\\.+*?()|{}^$-]", r"\\\g<0>", text)

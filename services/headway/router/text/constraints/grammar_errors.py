"""Says why a grammar does not compile, in terms of the request that it was built from.

llguidance's own message speaks of options that a client cannot set, and quotes our grammar.
"""

import json
import re
from collections.abc import Callable

from headway.common.model import grammars
from headway.router.text.constraints.schema import looks_around
from headway.router.text.schema_walk import Schema, place, resolve, subschemas

MAX_QUOTED_LENGTH = 200


def explain(error: str, grammar: str) -> str:
    error = re.split(r"\n +\d+ \| ", error)[0]  # The rest is an excerpt of the grammar.
    if "\nanswer: %lark {" in grammar:  # The client's own, so llguidance's words suit it.
        return "grammar: " + grammars.brief(re.sub(r"^(at [0-9()]+: )+", "", error))
    if at := re.match(r"at (\d+)\(\d+\): failed to compile JSON schema: ", error):
        line = grammar.split("\n")[int(at[1]) - 1]
        text, _, source = line.partition("%json ")[2].rpartition(" // ")
        return _explain_schema(error[at.end() :], json.loads(text), source)
    if fault := _regex_fault(error):
        return f"regex: {fault}"
    return grammars.known_cause(error) or "it cannot be compiled"


def _explain_schema(error: str, root: Schema, source: str) -> str:
    def where(keyword: str, at_fault: Callable[[object], bool] = lambda value: True) -> str:
        for pointer, part in subschemas(root):
            if keyword in part and at_fault(part[keyword]):
                return place(source, pointer, keyword)
        return source

    if found := re.match(r'Unimplemented keys: \["([^"]+)"', error):
        return f"{where(found[1])}: {found[1]} cannot be enforced"
    if found := re.match(r"Unknown format: (.*)", error):
        name = found[1]
        return f"{where('format', lambda value: value == name)}: this format cannot be enforced"
    if found := re.match(r"Invalid type: (.*)", error):
        name = found[1]
        return f"{where('type', lambda value: name in str(value))}: JSON has no such type"
    if error.startswith("oneOf constraints"):
        found_at = [pointer for pointer, part in subschemas(root) if "oneOf" in part]
        return (
            f"{place(source, found_at[0], 'oneOf') if len(found_at) == 1 else source}: "
            "oneOf can be enforced only if no value fits two of its branches; "
            "make each an object whose required tag has a string const of its own, or use anyOf"
        )
    if error.startswith("min/maxProperties"):
        return (
            f"{source}: minProperties and maxProperties need all listed properties to be required"
        )
    if "patternProperty regexes" in error:
        return f"{where('patternProperties')}: no name may match two of these patterns"
    if error.startswith("Unsatisfiable schema"):
        found = re.search(r"required property '(.*)' is", error)
        what = f"its required property {found[1][:MAX_QUOTED_LENGTH]!r}" if found else "it"
        return f"{source}: no value can satisfy {what}"
    if fault := _regex_fault(error):
        return f"{where('pattern', looks_around)}: {fault}"
    if error.startswith("circular reference"):
        return f"{source}: a $ref that leads back to itself cannot have other keywords beside it"
    if re.match(r"Pointer|Resource|Anchor|Invalid URI|Unknown specification", error):
        dangling = where("$ref", lambda value: resolve(root, value) is None)
        return f"{dangling}: a $ref or $schema names something that is not in the schema"
    if found := re.match(r"Expected .*? for '(\w+)'|(\$?\w+) must be a", error):
        return f"{source}: the value of {found[1] or found[2]} is not of the right type"
    return f"{source}: {grammars.known_cause(error) or 'it cannot be compiled as a JSON schema'}"


def _regex_fault(error: str) -> str:
    if "lookarounds not supported" in error:
        return r"\b cannot be enforced, nor can ^ and $ away from the ends"
    # These are worded for the expression's author already: "unclosed group".
    found = re.search(r"regex parse error:.*\nerror: ([^\n]*)", error, re.DOTALL)
    return found[1][:MAX_QUOTED_LENGTH] if found else ""

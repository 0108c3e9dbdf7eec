"""Keeps a schema's numbers exact. llguidance reads each as a float64, and writes integers through
an int64, so it would enforce a number near the one that was asked for.

A number that is written with a fraction or an exponent stands for the float64 nearest to it.
"""

import math
from collections.abc import Iterator
from decimal import Decimal
from itertools import product
from typing import Any

from headway.router.text.schema_walk import Schema

INT64_MAX = 2**63 - 1  # As a float it is 2**63, which llguidance turns back into this.
WIDEST_BOUND = 2**63 - 1024  # The largest float64 that is an int64.
ALL_EXACT = 2**53  # Every integer up to here is a float64.
SMALLEST_BOUND = 1e-80  # Closer to zero, a bound's regular expression nests too deep.
MAX_MULTIPLE = 2**32 // 10 - 1  # Remainders are worked out digit by digit, in 32 bits.
MAX_NUDGES = 16

# Each bound, and the sign of the side that it cuts off.
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def fit_numbers(schema: Schema, *, integers: bool, lenient: bool) -> dict[str, float]:
    """Narrows bounds, in place, to ones that llguidance enforces. Returns the keywords that cannot
    be enforced, each with the number at fault. `integers`: the value may be held to that type."""
    if lenient and isinstance(members := schema.get("enum"), list):
        exact = [one for one in members if not any(_inexact(one, integers))]
        schema["enum"] = exact or members  # Any exact member is a valid answer.
    faults = {}
    for keyword in ("const", "enum"):
        if number := next(_inexact(schema.get(keyword), integers), None):
            faults[keyword] = number
    faults |= _fit_bounds(schema, integers, lenient)
    step: Any = schema.get("multipleOf")
    if _is_number(step) and not _is_exact_multiple(step):
        faults["multipleOf"] = step
    return faults


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _inexact(value: Any, integers: bool) -> Iterator[float]:
    """The numbers within a constant that llguidance would change."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _inexact(item, integers)
    elif _is_number(value) and not _is_exact_constant(value, integers):
        yield value


def _is_exact_constant(number: float, integers: bool) -> bool:
    if isinstance(number, int) and abs(number) <= INT64_MAX:
        return float(number) == number or number == INT64_MAX
    if abs(number) > (WIDEST_BOUND if integers else 1e308):
        return False
    if isinstance(number, int):  # Written as the shortest digits of its float.
        return number != -(2**63) and Decimal(repr(float(number))) == number and _survives(number)
    return _survives(number)


def _survives(number: float) -> bool:
    """Whether llguidance's JSON reader gets this float back. It rounds twice: the digits, and then
    their product with a power of ten."""
    if isinstance(number, int) and abs(number) < 2**64:
        return True
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    assert isinstance(exponent, int)
    while (whole := int("".join(map(str, digits)))) >= 2**64:  # It drops what overflows.
        digits = digits[:-1]
        exponent += 1
    scale = float(f"1e{abs(exponent)}")
    return (whole * scale if exponent >= 0 else whole / scale) == abs(float(number))


def _fit_bounds(schema: Schema, integers: bool, lenient: bool) -> dict[str, float]:
    given = {keyword: schema[keyword] for keyword in _BOUNDS if _is_number(schema.get(keyword))}
    faults = {}
    for keyword, bound in given.items():
        fitted = _fit_bound(schema, keyword, integers)
        loses_integers = fitted != bound and ALL_EXACT <= abs(bound) < INT64_MAX
        if fitted is None or (loses_integers and not lenient):
            faults[keyword] = bound
        else:
            schema[keyword] = fitted
    for low, high in product(("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        are_fitted = {low, high} <= given.keys() - faults.keys()
        if are_fitted and given[low] <= given[high] and schema[low] > schema[high]:
            faults |= {low: given[low], high: given[high]}  # Narrowing has left nothing between.
    _close_far_range(schema, [keyword for keyword in given if keyword not in faults])
    return faults


def _fit_bound(schema: Schema, keyword: str, integers: bool) -> float | None:
    """A bound that llguidance enforces, and that lets nothing through which this one stops."""
    bound: float = schema[keyword]
    side = _BOUNDS[keyword]
    if bound * side >= INT64_MAX:  # The limit of a type, not a number that anyone will write.
        integer = schema.get("type") in ("integer", ["integer", "null"], ["null", "integer"])
        exclusive = bound == INT64_MAX and _is_exclusive(schema, keyword)
        return INT64_MAX if integer and side > 0 and not exclusive else side * WIDEST_BOUND
    if bound == 0 or (isinstance(bound, int) and abs(bound) < ALL_EXACT):
        return bound
    if not SMALLEST_BOUND <= abs(bound) <= WIDEST_BOUND:
        return None
    far = abs(bound) >= ALL_EXACT
    inmost = bound
    neighbour = int(bound) - side
    if integers and _is_exclusive(schema, keyword) and float(neighbour) != neighbour:
        inmost = neighbour  # It is no float64, so llguidance would allow the bound itself.
    nearest = float(bound)
    for _ in range(MAX_NUDGES):
        fitted = int(nearest) if far else nearest
        if fitted * side <= inmost * side and _survives(fitted):
            return fitted
        nearest = math.nextafter(nearest, -side * math.inf)
    return None


def _is_exclusive(schema: Schema, keyword: str) -> bool:
    """Draft 4 says so with a flag beside the bound."""
    twin = "exclusiveMaximum" if _BOUNDS[keyword] > 0 else "exclusiveMinimum"
    return keyword == twin or schema.get(twin) is True


def _close_far_range(schema: Schema, bounds: list[str]) -> None:
    """llguidance cannot leave a range open that starts at 19 digits."""
    if len({_BOUNDS[keyword] for keyword in bounds}) != 1:
        return
    side = _BOUNDS[bounds[0]]
    if any(schema[keyword] * -side >= 10**18 for keyword in bounds):
        schema.setdefault("minimum" if side > 0 else "maximum", -side * WIDEST_BOUND)


def _is_exact_multiple(step: float) -> bool:
    """llguidance finds the digits by multiplying by ten until no fraction is left."""
    if not 0 < abs(step) <= MAX_MULTIPLE:
        return False
    scaled = float(abs(step))
    places = 0
    while not scaled.is_integer():
        scaled *= 10
        places += 1
    return scaled <= MAX_MULTIPLE and Decimal(scaled).scaleb(-places) == Decimal(repr(abs(step)))

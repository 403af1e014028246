"""Which code reads which."""

import graphlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from nested_gp import Code

Wiring = dict[str, tuple[str, ...]]  # the names that each code reads, upstream codes first


def read_code(given: Any) -> Code:
    """A checked Code, whose inputs are a tuple and whose cost is a float."""
    name, function, sources, cost = Code(*given)
    if not (function is None or callable(function)):
        raise ValueError(f"code {name!r} has the function {function!r}: give a callable or None")
    if not isinstance(sources, Collection) or isinstance(sources, set | frozenset):
        raise ValueError(f"code {name!r} reads {sources!r}: give a tuple of names, in the order of its arguments")
    if len(sources) == 0:
        raise ValueError(f"code {name!r} has 0 inputs: name what it reads")
    if not isinstance(cost, Real) or not 0 <= float(cost) < np.inf:
        raise ValueError(f"code {name!r} has cost {cost!r}: give a positive, finite number, or 0 for a known formula")
    return Code(name, function, (sources,) if isinstance(sources, str) else tuple(sources), float(cost))


def read_codes(inputs: Sequence[str], given: Any) -> dict[str, Code]:
    """The codes by name, in the order given."""
    if not isinstance(given, Collection) or len(given) == 0 or not all(map(looks_like_a_code, given)):
        raise ValueError(f"codes must be a list of Code(name, function, inputs, cost), not {given!r}")
    codes = [read_code(code) for code in given]
    known = Counter([*inputs, *(code.name for code in codes)])
    duplicates = [name for name, count in known.items() if count > 1]
    if duplicates:
        raise ValueError(f"duplicate names {duplicates}: give each input and code its own")
    for code in codes:
        unknown = [source for source in code.inputs if source not in known]
        if unknown:
            raise ValueError(f"code {code.name!r} reads unknown names {unknown}: choose among {list(known)}")
    return {code.name: code for code in codes}


def looks_like_a_code(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) in (3, 4)


def wire(codes: Mapping[str, Code]) -> Wiring:
    """The codes' sources, in an order that does not depend on the one in which they were given."""
    sources = {name: tuple(codes[name].inputs) for name in sorted(codes)}
    try:
        order = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError as error:
        raise ValueError(f"the codes form a loop, {' -> '.join(error.args[1])}: wrap it in one code") from None
    return {name: sources[name] for name in order if name in sources}


def final_codes(wiring: Wiring) -> list[str]:
    """The codes that no other reads."""
    read = set().union(*wiring.values())
    return [name for name in wiring if name not in read]


def leading_to(wiring: Wiring, codes: Iterable[str]) -> Wiring:
    """The part of the network that these codes need."""
    needed = set(codes)
    for name in reversed(wiring):
        if name in needed:
            needed.update(wiring[name])
    return {name: sources for name, sources in wiring.items() if name in needed}


def read_target(wiring: Wiring, code: Any, remedy: str = "code={!r}") -> str:
    """The code whose result is wanted: the one named, or else the only final one."""
    finals = final_codes(wiring)
    if code is None and len(finals) > 1:
        raise ValueError(f"the network has several final codes, {finals}: choose, as in {remedy.format(finals[0])}")
    if code is not None and code not in list(wiring):
        raise ValueError(f"{code!r} is not a code: the codes are {list(wiring)}")
    return finals[0] if code is None else code

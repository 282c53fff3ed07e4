"""Learning a model's call syntax from its template: let it write calls with known parts, and see what it
puts around them. So few families need code of their own."""

import re
from collections.abc import Iterable
from itertools import takewhile

from ...tokenizer.base import any_of
from .notations import Json, Notation, Quoted, Tagged
from .syntax import ID, TAG, CallSyntax

CALLED, SAID = "probe_called", "probe_said"
IDS = "probe0000", "probe0001"
ARGUMENTS = {"probe_a": "probe_1", "probe_b": "probe_2"}

_JSON = re.compile(r'(?s)(.*?)\{\s*"probe_a": ?"probe_1",\s*"probe_b": ?"probe_2"\s*\}(.*)')
_QUOTED = re.compile(r"(?s)(.*?)\{probe_a:(<.+?>)probe_1\2,probe_b:\2probe_2\2\}(.*)")
_TAGGED = re.compile(r"(?s)(.*?)(<[^<]*)probe_a(.+?)probe_1(\s*)(<.+?>)(\s*)\2probe_b\3probe_2\4\5\6(.*)")
_UNITS = re.compile(rf"(?s){TAG.pattern}|.")


def learn_syntax(said: str, one_call: str, two_calls: str, ends: Iterable[str]) -> CallSyntax | None:
    """From three renderings, in which the reply is `SAID`, one call and two calls. `ends` end a turn."""
    before, _, after = said.partition(SAID)
    end, ids = any_of([after.strip(), *ends]), any_of(IDS)
    opening, *calls = ids.sub(ID, two_calls).split(CALLED)
    if len(calls) != 2:  # the template refuses a second call, or leaves it out
        opening, *calls = ids.sub(ID, one_call).split(CALLED)
        calls = calls if len(calls) == 1 else []
    if not (calls and (first := _parted(calls[0])) and (last := _parted(calls[-1]))):
        return None
    pairs = zip(_UNITS.findall(before), _UNITS.findall(opening), strict=False)  # never half a tag
    shared = "".join(unit for unit, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    opening = opening.removeprefix(shared).rpartition("</think>")[2]
    middle, notation, between = first
    closing = end.split(last[2])[0].rstrip()
    if not opening.strip():
        return None
    opening = opening.lstrip() if TAG.match(opening.lstrip()) else opening.lstrip("\n")
    return _with_slips(
        CallSyntax((opening,), (middle,), between if len(calls) == 2 else None, closing, notation)
    )


def _parted(call: str) -> tuple[str, Notation, str] | None:
    """From the end of a call's name: what comes before the arguments, their notation, and what follows."""
    if found := _JSON.fullmatch(call):
        return found[1], Json(), found[2]
    if found := _QUOTED.fullmatch(call):
        return found[1], Quoted(found[2]), found[3]
    if found := _TAGGED.fullmatch(call):
        return found[1], Tagged(*found.groups()[1:-1]), found[7]
    return None


def _with_slips(syntax: CallSyntax) -> CallSyntax:
    """What trained models write in place of their template's form."""
    openings, middles = syntax.openings, syntax.middles
    if openings[0] == '{"name": "':  # Llama 3
        openings += '{"name":"', '{"type": "function", "name": "', '{"type":"function","name":"'
        keys, styles = ("arguments", "parameters"), ('", "{}": ', '","{}":', '","{}": ')
        middles += tuple(style.format(key) for key in keys for style in styles)
    elif openings[0] == " to=functions.":  # gpt-oss
        openings += ("<|channel|>commentary to=functions.",)
        kinds = " <|constrain|>json", "<|constrain|>json", " json", ""
        middles += tuple(f"{x}{kind}<|message|>" for x in ("", "<|channel|>commentary") for kind in kinds)
    return syntax._replace(openings=openings, middles=tuple(dict.fromkeys(middles)))

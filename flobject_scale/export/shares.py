"""The sides of a split, as `--split` names them, and what they got."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from flobject_scale.errors import UsageError

if TYPE_CHECKING:
    from flobject_scale.export.funnel import Side

_NAME = re.compile(r"[a-z][a-z0-9_-]{0,31}")
_MOST_SIDES = 100
_ROUNDING = 0.011  # by which the shares may miss 1, as three of 0.33 do
_FAR_OFF = 2  # times more or fewer clips than a side's share
_EXAMPLE = "as in train=0.9,val=0.1"


def shares_in(split: str | Mapping[str, float]) -> dict[str, float]:
    """Return each side's share by its name, in the order given, or raise if that is no split."""
    if isinstance(split, str):
        parts = [part.partition("=") for part in split.split(",")]
        given: list[tuple[str, str | float]] = [(name.strip(), share.strip()) for name, _, share in parts]
    elif isinstance(split, Mapping):
        given = list(split.items())
    else:
        raise UsageError(f"--split takes names with their shares, {_EXAMPLE}")
    shares: dict[str, float] = {}
    for name, share in given:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise UsageError(
                f"--split cannot name a side {name!r}; give a lower-case letter and then up to 31 lower-case letters, "
                f"digits, - or _, {_EXAMPLE}"
            )
        if name in shares:
            raise UsageError(f"--split names {name} twice")
        shares[name] = _share_of(name, share)
    total = sum(shares.values())
    if abs(total - 1) > _ROUNDING:
        raise UsageError(f"the shares of --split add up to {total:g}; they must add up to 1, {_EXAMPLE}")
    if len(shares) > _MOST_SIDES:
        raise UsageError(f"--split has {len(shares):,} sides, and the limit is {_MOST_SIDES}")
    return shares


def _share_of(name: str, given: str | float) -> float:
    try:
        share = float(given)
    except (TypeError, ValueError):
        share = math.nan
    if not 0 < share <= 1:
        raise UsageError(f"--split cannot give {name} the share {given!r}; give one above 0 and up to 1, {_EXAMPLE}")
    return share


def side_lines(sides: Sequence["Side"], shares: Mapping[str, float]) -> Iterator[str]:
    """Yield a line about each side, and one with the cure if any is empty or far from its share."""
    total = sum(side.clips for side in sides)
    faults = []
    for side in sides:
        share = side.clips / max(total, 1)
        yield f"{side.name}: {side.clips:,} clips ({share:.0%}), {side.hours:,.3f} hours, {side.sources:,} sources"
        if not side.clips:
            faults.append(f"{side.name} is empty")
        elif not 1 / _FAR_OFF <= share / shares[side.name] <= _FAR_OFF:
            faults.append(f"{side.name} is far from its share")
    if total and faults:
        yield (
            f"{', and '.join(faults)}: sources go to a side whole, along with all that share footage with them; "
            "try another --seed, other shares, or more sources"
        )

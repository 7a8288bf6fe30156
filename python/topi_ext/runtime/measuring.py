"""The one switch for all timing that the user did not ask for."""

import os

_SPELLINGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def measuring_is_on() -> bool:
    text = os.environ.get("TOPI_EXT_MEASURE") or "1"
    if (is_on := _SPELLINGS.get(text.strip().lower())) is None:
        raise ValueError(f"TOPI_EXT_MEASURE must be 0 or 1 (or false/true, no/yes, off/on), got {text!r}")
    return is_on

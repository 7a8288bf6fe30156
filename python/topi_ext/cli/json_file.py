"""A workload file as JSON, with errors that say what an editor left in it."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

_MOST_MEGABYTES = 64


class Entry(dict[str, Any]):
    """A JSON object with its keys in lower case."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        keys = [key.strip().lower() for key, _ in pairs]
        super().__init__(zip(keys, (value for _, value in pairs)))
        self.repeated = [key for key, count in Counter(keys).items() if count > 1] if len(keys) > len(self) else []


def read_json(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read((_MOST_MEGABYTES << 20) + 1)
    if len(data) > _MOST_MEGABYTES << 20:
        raise ValueError(f"{path}: is over the limit of {_MOST_MEGABYTES} MB for a workload file")
    try:
        return json.loads(data, object_pairs_hook=Entry)
    except json.JSONDecodeError as error:
        cause = f"{_cause(error)}: line {error.lineno} column {error.colno}"
    except UnicodeError:
        cause = "it is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        cause = "its lists or objects are nested too deeply"
    except ValueError:
        cause = "a number has thousands of digits"
    raise ValueError(f"{path}: not valid JSON: {cause}")


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after:
        return "the file ends too early" if before else "the file is empty"
    if after.startswith(("//", "/*", "#")):
        return "JSON allows no comment"
    if re.match(r",\s*[]}]", before[-1:] + after) or re.match(r",\s*[]}]", after):
        return "JSON allows no trailing comma"
    if after[0] in "'\u2018\u2019\u201c\u201d":
        return "a string needs straight double quotes"
    if word := re.match(r"(True|False|None)\b", after):
        return f"write {word[0].lower().replace('none', 'null')} for {word[0]}"
    if after[0] == "(":
        return "a list needs square brackets"
    if error.msg == "Extra data":
        return "more follows the first value; the layers must be in one list"
    return error.msg.removesuffix(" at")

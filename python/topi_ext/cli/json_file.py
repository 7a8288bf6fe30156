"""A workload file as JSON, with errors that say what an editor left in it."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from ..autotvm.json_faults import json_fault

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
        cause = f"{json_fault(error)}: line {error.lineno} column {error.colno}"
    except UnicodeError:
        cause = "it is not UTF-8 text; save it as UTF-8"
    except RecursionError:
        cause = "its lists or objects are nested too deeply"
    except ValueError:
        cause = "a number has thousands of digits"
    raise ValueError(f"{path}: not valid JSON: {cause}")

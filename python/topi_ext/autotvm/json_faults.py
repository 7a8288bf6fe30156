"""Says what an editor left in a log or a workload file, where Python says only "Expecting value"."""

import json
import re


def json_fault(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after:
        return "it ends too early" if before else "it is empty"
    if after.startswith("```"):
        return "remove the Markdown fence"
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
        return "more follows the first value"
    return error.msg.removesuffix(" at")

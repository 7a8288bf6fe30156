"""The manual shows the stored rows. After a new run, or new records, run `scripts/write_figures.py`."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(ROOT / "scripts/write_figures.py")


def test_the_tables_are_those_of_the_stored_rows(script):
    shown = set()
    for page, text in script["pages"](script["stored_families"]()).items():
        assert page.read_text() == text, page.name
        shown.update(re.findall(r"<!-- (\w+) -->\n\W", text))
    assert shown >= {
        "models",
        "steps",
        "compiled",
        "kinds",
        "summary",
        "unseen",
        "conditions",
        "relax",
        "relax_costs",
        "layers",
    }


def test_the_chart_has_their_figures(script, tmp_path):
    def labels(path):
        return re.findall(r">([^<]+)</text>", path.read_text())

    script["draw"](script["stored_families"](), tmp_path / "chart.svg")
    assert labels(ROOT / "docs/families.svg") == labels(tmp_path / "chart.svg") != []

"""Sphinx's settings. The source folder is the repository's root, so a link means the same here as on a Git host."""

import re

from topi_ext import __version__

project, release = "topi_ext", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "docs/reference/*.rst"]
exclude_patterns = [".*", "build"]
myst_heading_anchors = 3

autodoc_inherit_docstrings = False
python_maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_extra_path = ["index.html"]
html_copy_source = html_show_copyright = False


def add_navigation(app, page, source):
    """The README cannot hold Sphinx's directives itself, since PyPI and Git hosts would print them."""
    if page == root_doc:
        source[0] += "\n" + (app.confdir / "navigation.txt").read_text()


def convert_code_spans(app, what, name, obj, options, lines):
    """Docstrings mark code as Markdown does, and autodoc reads reStructuredText."""
    lines[:] = [re.sub(r"`([^`]+)`", r"``\1``\\ ", line) for line in lines]


def setup(app):
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", convert_code_spans)

"""An operator lives in its folder, and few other files know of it."""

import ast
import io
import re
import tokenize
from pathlib import Path

import pytest

import topi_ext
from topi_ext.ops.catalog import OPERATORS

PACKAGE = Path(topi_ext.__file__).parent
MOST_FILES = 6
# An operator is also known by its own name.
OTHER_NAMES = {
    "conv": ["convolution"],
    "deform_conv": ["deform", "deformable", "deformable_conv", "deformable_convolution"],
    "deformable_attention": ["deformable_attn", "deform_attn"],
    "resize": ["interpolate", "upsample"],
    "roi_align": ["rois"],
}
SPELLINGS = {name: one.name for one in OPERATORS for name in (one.name, *OTHER_NAMES.get(one.name, ()))}
NAMES = re.compile(f"(?<![a-z])(?:{'|'.join(sorted(SPELLINGS, key=len, reverse=True))})(?![a-z])")
# PyTorch's name for cuDNN's precision, which is read with its other flags for every operator.
TF32_SETTING = re.compile(r'"cuda", "conv"|Float32Op::CONV')


def code_of(path):
    """The identifiers and strings, without comments and docstrings."""
    text = TF32_SETTING.sub("", path.read_text())
    if path.suffix != ".py":
        return re.findall(r"\w+", re.sub(r"//.*", "", text))
    statements = [node.value for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Expr)]
    docstrings = {node.lineno for node in statements if isinstance(node, ast.Constant)}
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return [one.string for one in tokens if one.type != tokenize.COMMENT and one.start[0] not in docstrings]


def operators_named(token):
    words = re.sub(r"(?<=[a-z])(?=[A-Z])| ", "_", token.replace("RoI", "Roi")).lower()
    return {SPELLINGS[name] for name in NAMES.findall(words)}


@pytest.fixture(scope="module")
def naming():
    """For each operator, the files that name it, with their first token that does."""
    found = {operator.name: {} for operator in OPERATORS}
    for path in sorted(path for suffix in ("py", "cpp", "h") for path in PACKAGE.rglob(f"*.{suffix}")):
        for token in dict.fromkeys(code_of(path)):
            for name in operators_named(token):
                found[name].setdefault(path.relative_to(PACKAGE).as_posix(), token)
    return found


@pytest.mark.parametrize("name", [operator.name for operator in OPERATORS])
def test_few_files_outside_its_folder_name_an_operator(naming, name):
    outside = [f"{path}: {token}" for path, token in naming[name].items() if not path.startswith(f"ops/{name}/")]
    assert f"torch/ops/{name}.py" in naming[name]
    assert len(outside) <= MOST_FILES, "\n".join(outside)

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sdu"
LAYERS = ["cli", "experiments", "methods", "metrics", "engine", "data", "report", "runs"]


def imports(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield node.module
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_imports_point_down(layer):
    forbidden = [f"sdu.{above}" for above in LAYERS[: LAYERS.index(layer)]]
    if "sdu.engine" in forbidden:
        forbidden += ["torch", "transformers"]
    assert not [module for module in imports(layer) if module.startswith(tuple(forbidden))]

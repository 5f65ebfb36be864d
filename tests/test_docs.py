"""The code in the README and the docs, the examples, and the site. test_guides.py has the guides."""

import ast
import re

import guide
import processes
import pytest

ROOT = processes.ROOT
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
# What each example must print: a pattern for its result, and the range of that.
EXAMPLES = {
    "variational_classifier": (r"accuracy: (\S+)%", 92, 100),
    "values_and_gradients": (r"and gradients: (\S+)", 0, 0.04),
    "varying_lengthscale": (r"a varying lengthscale: (\S+)", 0, 0.18),
    "custom_kernel": (r"Fitted: .*beta=([\d.]+)", 0.7, 1),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page):
    assert len(guide.run(page)) > 2  # More than `__name__` and `__builtins__`.


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_print_a_good_result_and_draw_a_picture(name, tmp_path):
    pattern, low, high = EXAMPLES[name]
    printed = processes.finish(processes.start(ROOT / f"scripts/examples/{name}.py", cwd=tmp_path))
    assert low <= float(re.search(pattern, printed)[1]) <= high
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000


def test_the_site_builds_without_warnings(tmp_path):
    processes.finish(
        processes.start("-m", "mkdocs", "build", "--strict", "-f", ROOT / "configs/mkdocs.yml", "-d", tmp_path)
    )
    assert "<math" in (tmp_path / "kernels.html").read_text()
    assert "learn_nu" in (tmp_path / "api.html").read_text()

    # MkDocs checks the links between pages, but not the README's.
    readme = (ROOT / "README.md").read_text()
    links = re.findall(r"\]\((docs/[^)#]+)#?(.*?)\)", readme)
    for path, anchor in links:
        assert (ROOT / path).is_file()
        assert not anchor or f'id="{anchor}"' in (tmp_path / path[5:]).with_suffix(".html").read_text()
    unlisted = {page.name for page in ROOT.glob("docs/**/*.md") if str(page.relative_to(ROOT)) not in dict(links)}
    assert unlisted == {"index.md", "api.md"}


def defined_in(path):
    """What a module defines at its top level and in its classes."""
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.Assign):
            yield from map(ast.unparse, node.targets)
        elif isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield from (node.name, f"{path.stem}.{node.name}")
            for method in node.body:
                if isinstance(method, ast.FunctionDef):
                    yield from (method.name, f"{node.name}.{method.name}")


def test_what_the_architecture_page_names_exists():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "torchkernels"
    names = set(re.findall(r"`([\w./]+)`", page))
    paths = {name for name in names if name.endswith((".py", "/"))}
    assert not [path for path in paths if not ((ROOT if path.startswith("tests/") else package) / path).exists()]
    defined = {name for path in [*package.rglob("*.py"), ROOT / "tests/catalogue.py"] for name in defined_in(path)}
    assert names - paths - defined == {"ExactGP", "LinearOperator"}

    steps = re.findall(r"^\| `([\w.]+)` \| `([\w/]+\.py)` \|", page, re.MULTILINE)
    assert steps
    assert not [(name, path) for name, path in steps if name not in defined_in(package / path)]

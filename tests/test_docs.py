"""The code in the README and the docs, the examples, and the site."""

import re

import processes
import pytest

ROOT = processes.ROOT
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]
# What each example must print: a pattern for its result, and the range of that.
EXAMPLES = {
    "co2_forecast": (r"1994-2001: (\S+)", 0, 4),
    "deep_kernel": (r"RMSE: (\S+)", 0, 1.2),
    "batched_covariances": (r"order: \[(\S+),", 0.2, 0.3),
    "variational_classifier": (r"accuracy: (\S+)%", 92, 100),
    "bayesian_optimisation": (r"evaluations: (\S+)", 0.39, 0.7),
    "values_and_gradients": (r"and gradients: (\S+)", 0, 0.04),
    "gap_filling": (r"cover (\S+)%", 88, 99),
    "globe": (r"on the sphere: (\S+),", 0, 0.35),
    "varying_lengthscale": (r"a varying lengthscale: (\S+)", 0, 0.18),
    "terrain_simulations": (r"cover (\S+)%", 80, 97),
    "thompson_sampling": (r"evaluations: (\S+)", -1.04, -1),
    "custom_kernel": (r"Fitted: .*beta=([\d.]+)", 0.7, 1),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert code
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("script", sorted(ROOT.glob("scripts/examples/*.py")), ids=lambda script: script.stem)
def test_examples_print_a_good_result_and_draw_a_picture(script, tmp_path):
    pattern, low, high = EXAMPLES[script.stem]
    assert low <= float(re.search(pattern, processes.finish(processes.start(script, cwd=tmp_path)))[1]) <= high
    assert (tmp_path / f"{script.stem}.png").stat().st_size > 10_000


def test_the_site_builds_without_warnings(tmp_path):
    processes.finish(
        processes.start("-m", "mkdocs", "build", "--strict", "-f", ROOT / "configs/mkdocs.yml", "-d", tmp_path)
    )
    assert "<math" in (tmp_path / "kernels.html").read_text()
    assert "learn_nu" in (tmp_path / "api.html").read_text()

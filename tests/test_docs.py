import doctest
import re
import runpy
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from fastgd.estimators import gd

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text("utf-8"), re.S)


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)])
def test_examples_run(page):
    exec("\n".join(map(textwrap.dedent, examples(page))), {})


def test_the_readme_fits_a_file(data_folder):
    Path("flights.parquet").symlink_to(data_folder / "flights.parquet")
    exec(examples("README.md", "py")[0], {})
    assert Path("fit.png").exists()


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([^)#]+)", PAGES[page].read_text("utf-8")):
        assert (PAGES[page].parent / link).exists(), link


def test_docstring_examples():
    assert doctest.testmod(gd) == (0, 3)


def test_the_demonstration(capsys):
    runpy.run_module("fastgd", run_name="__main__")
    assert "R squared is 0.5177" in capsys.readouterr().out

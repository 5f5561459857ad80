"""Redraw the tour's pictures by running its examples: ``python docs/figures.py``."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent

if __name__ == "__main__":
    plt.rcParams["figure.figsize"] = 6.4, 4.2
    names = {}
    examples = r"```python\n(.*?)```\n\n!\[[^]]*\]\((\S+)\)"
    for code, image in re.findall(examples, (DOCS / "tour.md").read_text("utf-8"), re.S):
        exec(code, names)
        plt.savefig(DOCS / image, dpi=90)
        plt.close("all")

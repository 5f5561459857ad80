"""Every generated table that a harness times. All are seeded."""

import functools
from typing import Any, NamedTuple

import numpy as np
from scipy import signal, sparse
from sklearn.feature_extraction.text import TfidfTransformer


def _fourier(shape, coef, model, rng):
    """Random Fourier features of 12 normal columns, and a smooth function of those."""
    m, d = shape.rows, shape.columns
    Z, X = rng.standard_normal((m, 12)), np.empty((m, d), shape.dtype)
    frequencies, phases = 0.3 * model.standard_normal((12, d)), model.uniform(0, 2 * np.pi, d)
    for first in range(0, m, 1000):
        angles = Z[first : first + 1000] @ frequencies + phases
        X[first : first + 1000] = np.cos(angles.astype(np.float32)) * np.sqrt(2 / d)
    return X, np.sin(Z[:, 0]) + Z[:, 1] * Z[:, 2] + 0.1 * rng.standard_normal(m)


def _walk(shape, coef, model, rng):
    """Each row is a random walk along the columns."""
    X = rng.standard_normal((shape.rows, shape.columns)).cumsum(axis=1)
    return X, X @ coef / np.sqrt(shape.columns) + rng.standard_normal(shape.rows)


def _series(shape, coef, model, rng):
    """Each row is an AR(1) series along the columns, with a correlation of 0.6."""
    X = signal.lfilter([0.8], [1, -0.6], rng.standard_normal((shape.rows, shape.columns)))
    return X, X @ coef + 3 * rng.standard_normal(shape.rows)


def _counts(shape, coef, model, rng):
    """Words of Zipf's frequencies in documents of uneven length; 40% from one of 50 topics."""
    m, d = shape.rows, shape.columns
    rows = np.repeat(np.arange(m), 1 + (shape.entries * rng.lognormal(-0.3, 0.8, m)).astype(int))
    ranks = (d ** rng.random(len(rows))).astype(int)
    topics = (100 + rng.integers(0, 50, m) * (d // 200))[rows] * (rng.random(len(rows)) < 0.4)
    words = model.permutation(d)[(ranks + topics) % d]
    X = sparse.csr_matrix((np.ones(len(rows)), (rows, words)), (m, d))
    return X, X @ coef + rng.standard_normal(m)


def _tfidf(shape, coef, model, rng):
    """Those counts as TF-IDF."""
    X = TfidfTransformer().fit_transform(_counts(shape, coef, model, rng)[0])
    return X, X @ coef + 0.3 * rng.standard_normal(shape.rows)


CORRELATED = {
    "Fourier": _fourier,
    "walk": _walk,
    "AR(1)": _series,
    "counts": _counts,
    "TF-IDF": _tfidf,
}


class Workload(NamedTuple):
    """A shape and a kind of table.

    ``normal`` has independent standard columns, on which plain descent works. ``raw`` has columns
    that are correlated, offset, and on scales from 0.1 to 100. ``heavy`` adds heavy tails to the
    rows and the noise, and ``collinear`` has a condition number near 1e5. ``sparse`` is CSR with
    ``entries`` values a row, in columns of power-law frequency; ``uniform`` spreads them evenly.
    The kinds in ``CORRELATED`` are described there. A model uses two thirds of the columns, or
    about ``used`` of them.
    """

    kind: str
    rows: int
    columns: int
    dtype: str = "float64"
    entries: int = 0
    used: int = 0

    def __str__(self) -> str:
        sizes = (
            f"{n // 10**6}M"
            if n % 10**6 == 0
            else f"{n // 1000}k"
            if n % 1000 == 0 and n > 9999
            else f"{n:,}"
            for n in self[1:3]
        )
        notes = [self.dtype] * (self.dtype != "float64") + [f"{self.entries} a row"] * bool(
            self.entries
        )
        notes += [self.kind] * (self.kind in CORRELATED) + [f"({self.used} used)"] * bool(self.used)
        return " ".join([" x ".join(sizes), *notes])

    @functools.lru_cache(maxsize=1)  # noqa: B019  (keeps one table, on purpose)
    def make(self, seed: int = 0) -> tuple[Any, Any]:
        """X and y. Seeds give different rows of one model."""
        kind, m, d = self[:3]
        model, rng = np.random.default_rng(d), np.random.default_rng([d, seed])
        coef = model.standard_normal(d) * (np.arange(d) % 3 < 2)
        if self.used:
            coef *= model.random(d) < 1.5 * self.used / d
        if kind in CORRELATED:
            return CORRELATED[kind](self, coef, model, rng)
        noise = rng.standard_t(2.5, m) if kind == "heavy" else rng.standard_normal(m)
        if self.entries:
            draws = rng.random(m * self.entries)
            columns = (d**draws - 1 if kind == "sparse" else d * draws).astype(np.int32)
            starts = np.arange(m + 1, dtype=np.int32) * self.entries
            X = sparse.csr_matrix((rng.standard_normal(draws.size), columns, starts), (m, d))
            X.sum_duplicates()
            return X.astype(self.dtype), 3 + X @ coef + noise
        X = rng.standard_normal((m, d))
        if kind != "normal":
            X += (1e5 / d**0.5 if kind == "collinear" else 0.7) * rng.standard_normal((m, 1))
        if kind == "heavy":
            X *= 1 / rng.random((m, 1)) ** 0.4
        y = 3 + X @ coef + noise
        if kind != "normal":
            X += model.uniform(-5, 5, d)
            X *= 10 ** model.uniform(1 if "int" in self.dtype else -1, 2, d)
        return X.astype(self.dtype, copy=False), y.astype("f4" if self.dtype == "float32" else "f8")

    def scaled(self, share: float) -> "Workload":
        """The same table with a share of the rows."""
        return self._replace(rows=max(int(self.rows * share), min(self.rows, 5000)))


class Panel(NamedTuple):
    """A frame of normal columns and of categories with these numbers of levels.

    Levels are drawn independently, unless the first two factors are a ``chain``: workers sorted
    along firms, with 5% of their rows at one of the three nearest firms on either side.
    """

    rows: int
    columns: int
    levels: tuple[int, ...]
    chain: bool = False

    def __str__(self) -> str:
        sizes = ", ".join(f"{n // 1000}k" if n > 999 else str(n) for n in self.levels)
        kind = "weakly linked factors" if self.chain else "factors"
        return f"{Workload('normal', self.rows, self.columns)}, {kind} of {sizes}"

    def make(self) -> tuple[Any, Any]:
        """X and y."""
        import pandas as pd

        m, rng = self.rows, np.random.default_rng(self.columns)
        codes = [rng.integers(0, count, m) for count in self.levels]
        if self.chain:
            moves = rng.choice([-3, -2, -1, 1, 2, 3], m) * (rng.random(m) < 0.05)
            home = codes[0] * self.levels[1] // self.levels[0]
            codes[1] = np.clip(home + moves, 0, self.levels[1] - 1)
        effects = [rng.standard_normal(n)[own] for n, own in zip(self.levels, codes, strict=True)]
        X = {f"x{j}": rng.standard_normal(m) + 0.3 * effects[0] for j in range(self.columns)}
        y = 3 + sum(X.values()) + sum(effects) + rng.standard_normal(m)
        for f, (count, own) in enumerate(zip(self.levels, codes, strict=True)):
            X[f"f{f}"] = pd.Categorical.from_codes(own, range(count))
        return pd.DataFrame(X), y

    def scaled(self, share: float) -> "Panel":
        """The same table with a share of the rows, and of the levels of its large factors."""
        levels = tuple(int(n * share) if n > 999 else n for n in self.levels)
        return self._replace(rows=int(self.rows * share), levels=levels)


PANELS = [
    Panel(5 * 10**6, 8, (300, 100, 50, 24, 7)),
    Panel(3 * 10**6, 3, (200_000, 20_000)),
    Panel(10**6, 2, (100_000, 5000, 10), chain=True),
]
EPOCHS = [
    Workload("normal", *shape)
    for shape in [(8 * 10**6, 1), (4 * 10**6, 10), (500_000, 100), (50_000, 1000)]
]
FITS = [Workload("raw", *shape) for shape in [(4 * 10**6, 10), (10**6, 100), (100_000, 1000)]]
ROBUST = [Workload("raw", 200_000, 50), Workload("raw", 10**6, 100)]
SPARSE = Workload("sparse", 500_000, 100_000, entries=40)
SPARSE_LASSO = Workload("uniform", 5000, 20_000, entries=100)
CUBIC = Workload("raw", 10**6, 8)
TINY = Workload("raw", 200, 5)
SMALL = Workload("normal", 2000, 10)
NARROW = Workload("normal", 500_000, 10)
WIDE = Workload("normal", 20_000, 300)

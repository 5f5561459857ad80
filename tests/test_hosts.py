"""fastgd inside other people's programs. Each runs in a real process, with a time limit."""

import hashlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import fastgd
from tests import guest

ROOT = Path(__file__).parents[1]
posix = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's processes and signals")
PRELUDE = "import os, sys, time, numpy as np, fastgd\nfrom tests.guest import X, y, answer\n"
SMALL = "import fastgd; print(fastgd.predict([[2.0] * 9], [1] * 10)[0])"


def start(code, cwd=ROOT, **variables):
    environment = {**os.environ, "PYTHONPATH": str(cwd), **variables}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], cwd=cwd, env=environment, **pipes)


def finish(process):
    with process:
        try:
            out, errors = process.communicate(timeout=180)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return out.strip()


def run(code, **variables):
    return finish(start(PRELUDE + textwrap.dedent(code), **variables))


@pytest.fixture(scope="module")
def expected():
    return hashlib.sha256(guest.answer()).hexdigest()


POOL = """
    import multiprocessing
    fastgd.batch_gradient_descent(X, y, 0.1, 1, verbose=True)
    multiprocessing.set_start_method({method!r})
    with multiprocessing.Pool(2) as pool:
        answers = pool.map(answer, range(2))
"""
HOSTS = {
    "threads": """
        from concurrent.futures import ThreadPoolExecutor
        answers = list(ThreadPoolExecutor(4).map(answer, range(12)))
    """,
    "fork while another thread fits": """
        import threading
        busy = threading.Thread(target=lambda: [answer() for _ in range(20)])
        busy.start()
        for _ in range(5):
            if (child := os.fork()) == 0:
                os._exit(answer() != first)
            assert os.waitpid(child, 0)[1] == 0
        answers = [answer()]
    """,
    **{method: POOL.format(method=method) for method in ("fork", "spawn", "forkserver")},
    "dask workers": """
        from distributed import Client
        with Client(n_workers=2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
            answers = client.gather(client.map(answer, range(2)))
    """,
    "after the main thread has ended": """
        import atexit
        atexit.register(lambda: answer() == first or os._exit(1))
        answers = []
    """,
}
REPORT = "\nimport hashlib; print(*{hashlib.sha256(a).hexdigest() for a in [first, *answers]})"


@posix
@pytest.mark.parametrize("host", HOSTS)
def test_the_answer_is_the_same_in_any_host(expected, host):
    assert run("first = answer()\n" + textwrap.dedent(HOSTS[host]) + REPORT) == expected


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_a_parallel_grid_search(expected, backend):
    code = f"""
        import joblib
        from sklearn.model_selection import GridSearchCV
        for model in fastgd.GDRegressor(), fastgd.SGDRegressor(random_state=0):
            with joblib.parallel_config({backend!r}):
                searches = [GridSearchCV(model, {{"alpha": [0, 1]}}, n_jobs=n) for n in (1, 2)]
                searches = [search.fit(X, y) for search in searches]
            print(np.array_equal(*(search.cv_results_["mean_test_score"] for search in searches)))
    """
    assert run(code).split() == ["True", "True"]


@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_numbas_own_threads_are_never_started(expected, layer):
    code = textwrap.dedent(HOSTS["threads"]) + "first = answer()\n"
    code += "from numba.np.ufunc import parallel; assert not parallel._is_initialized"
    assert run(code + REPORT, NUMBA_THREADING_LAYER=layer) == expected


@posix
@pytest.mark.parametrize(
    ("limit", "variables"),
    [
        ("", {"OMP_NUM_THREADS": "1"}),
        ("", {"NUMBA_NUM_THREADS": "1"}),
        ("os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])", {}),
    ],
)
def test_limits_on_threads_are_obeyed(expected, limit, variables):
    code = f"{limit}\nimport threading; first, answers = answer(), []\n"
    code += "assert threading.active_count() == 1"
    assert run(code + REPORT, **variables) == expected


def test_blas_gets_its_threads_back(expected):
    code = """
        import scipy.linalg, threadpoolctl
        from concurrent.futures import ThreadPoolExecutor
        blas = threadpoolctl.ThreadpoolController().select(user_api="blas")
        counts = lambda: [library["num_threads"] for library in blas.info()]
        before = counts()
        list(ThreadPoolExecutor(4).map(answer, range(8)))
        print(counts() == before or (before, counts()))
    """
    assert run(code) == "True"


@posix
def test_ctrl_c_ends_any_fit_and_leaves_the_model(expected):
    code = """
        import pickle, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        wide = np.random.default_rng(0).random((30_000, 1500))
        gd, sgd = fastgd.GDRegressor().fit(X, y), fastgd.SGDRegressor().fit(X, y)
        sgd.set_params(max_iter=10**9, tol=None)
        before = pickle.dumps((gd, sgd))
        calls = [
            lambda: fastgd.batch_gradient_descent(X, y, 0.1, 10**9),
            lambda: fastgd.minibatch_gradient_descent(X, y, 0.1, 10**9, batch_size=4096),
            lambda: fastgd.stochastic_gradient_descent(X, y, 1e-4, 10**9, backend="python"),
            lambda: gd.fit(wide, y[:30_000]),
            lambda: gd.fit_stream(iter(lambda: (X.copy(), y.copy()), None)),
            lambda: sgd.fit(X, y),
        ]
        for call in calls:
            for delay in 0.15, 0.15:  # the first may land in the compiler
                signal.setitimer(signal.ITIMER_REAL, delay)
                began = time.thread_time()
                try:
                    call()
                    raise SystemExit("it was not interrupted")
                except KeyboardInterrupt:
                    late = time.thread_time() - began - delay
            assert late < 0.5
        print(pickle.dumps((gd, sgd)) == before)
    """
    warm = "fastgd.GDRegressor().fit(np.random.rand(30_000, 1500), y[:30_000]); answer()\n"
    assert run(warm + textwrap.dedent(code)) == "True"


@pytest.fixture
def install(tmp_path):
    shutil.copytree(
        Path(fastgd.__file__).parent,
        tmp_path / "fastgd",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    return tmp_path


def test_importing_compiles_nothing(install):
    finish(
        start("import fastgd; fastgd.GDRegressor, fastgd.SGDRegressor", install, NUMBA_CACHE_DIR="")
    )
    assert not list(install.rglob("*.nbc"))


def test_nowhere_to_write(install):
    for folder in [path for path in install.rglob("*") if path.is_dir()]:
        (folder / "__pycache__").touch()  # a file in the folder's place stops root too
    nowhere = dict.fromkeys(
        ["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(install / "fastgd/py.typed")
    )
    assert finish(start(SMALL, install, **nowhere)) == "19.0"


def test_the_cache_survives_races_damage_and_edits(install):
    def again(code=SMALL):
        return start(code, install, NUMBA_CACHE_DIR="")

    single = SMALL.replace("[[2.0] * 9]", "__import__('numpy').full((1, 9), 2, 'f4')")
    assert [finish(process) for process in [again(), again(single), again()]] == ["19.0"] * 3
    hits = "; print(sum(fastgd.kernels.sums.products.predict.stats.cache_hits.values()))"
    assert finish(again(single + hits)).split() == ["19.0", "1"]
    for path in install.rglob("*.nbi"):
        path.write_bytes(path.read_bytes()[:20])
    assert finish(again()) == "19.0"
    helper = install / "fastgd/kernels/rows.py"
    helper.write_text(helper.read_text().replace("if shifted else x", "if shifted else x + x"))
    stale = set(install.rglob("*predict*.nb[ci]"))
    assert finish(again()) == "37.0"
    assert not stale & set(install.rglob("*.nb[ci]"))


@pytest.mark.parametrize(
    "change",
    [
        "from numba.core import caching, codegen\n"
        "del caching.IndexDataCacheFile, codegen.JITCodeLibrary",
        "import sys; sys.modules['sklearn.callback'] = None",
    ],
    ids=["numba", "scikit-learn"],
)
def test_a_change_in_a_private_interface_does_not_break_the_import(change):
    assert finish(start(f"{change}\nfrom fastgd import GDRegressor\n{SMALL}")) == "19.0"


def test_without_the_compiler_a_call_says_what_is_wrong():
    code = """
        try:
            answer()
        except RuntimeError as error:
            print(error)
    """
    assert run(code, NUMBA_DISABLE_JIT="1").startswith("NUMBA_DISABLE_JIT is set")


@pytest.mark.skipif(not os.environ.get("FASTGD_SLOW"), reason="takes 11 GB; set FASTGD_SLOW=1")
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_more_than_two_billion_values(dtype):
    code = f"""
        X = np.zeros((22_000_000, 100), {dtype!r})
        X[:, 0], X[-1000:, -1] = np.arange(len(X)) % 7, 1
        y = 2.0 * X[:, 0] + 5.0 * X[:, -1]
        model = fastgd.GDRegressor().fit(X, y)
        theta = fastgd.stochastic_gradient_descent(X, y, 0.02, 1, shuffle=True).theta
        print(*np.round([model.coef_[-1], theta[-1], model.predict(X)[-1] - y[-1] + 5], 4))
    """
    assert run(code) == "5.0 5.0 5.0"

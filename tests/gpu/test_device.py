import importlib.util
import os
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastgd
from benchmarks import tables
from fastgd import GDRegressor
from fastgd.data.gpu import device
from fastgd.data.gpu.device import DeviceTable
from fastgd.data.memory.table import Table
from fastgd.kernels.losses import LossShape
from fastgd.solvers.losses import LOSSES
from tests.gpu import stand_in
from tests.oracles import correlated, objective


@pytest.mark.parametrize("d", [1, 10, 33, 200, 600])
@pytest.mark.parametrize(
    ("dtype", "loss"), [("f8", LossShape()), ("f4", LossShape(0.5, 3.0, -1.0, 2.0))]
)
def test_the_kernel_gives_the_sums_of_the_cpu(cupy, rng, d, dtype, loss):
    if device.Gradient is stand_in.Gradient:
        pytest.skip("needs a GPU or the simulator")
    X, y, weights = rng.random((19, d)).astype(dtype), rng.random(19), rng.random(19)
    arguments = rng.random(d), rng.standard_normal((1, d + 1)), [loss]
    used = slice(d + (3 if loss == LossShape() else 5))
    found = DeviceTable.read(cupy.asarray(X), y, weights).gradient(*arguments)
    assert_allclose(
        found[0, used], Table.read(X, y, weights).gradient(*arguments)[0, used], atol=1e-11
    )


@pytest.mark.parametrize("options", [{}, {"degree": 2}, {"loss": "huber", "epsilon": 1.0}], ids=str)
def test_a_small_fit_is_that_of_the_cpu(cupy, rng, options):
    (X, y), weights = correlated(rng, 40, 2), rng.random(40)
    model = GDRegressor(**options).fit(cupy.asarray(X), cupy.asarray(y), weights)
    expected = GDRegressor(**options).fit(X, y, weights).predict(X)
    assert_allclose(cupy.asnumpy(model.predict(cupy.asarray(X))), expected, atol=1e-4)


def test_bad_cells_are_named(cupy, base):
    base[0][7, 2] = np.nan
    with pytest.raises(ValueError, match="X, column 2, row 7 is NaN"):
        GDRegressor().fit(cupy.asarray(base[0]), base[1])


@pytest.mark.parametrize("name", ["portland", "housing", "hour", "flights", "housing-numeric"])
def test_real_tables(card, name, data_folder):
    (X, y), degree = tables.load(name), 3 if name == "housing-numeric" else 1
    model = GDRegressor(degree=degree).fit(card.asarray(X), card.asarray(y))
    expected = objective(GDRegressor(degree=degree).fit(X, y), X, y)
    assert objective(model, X, y) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(
    ("shape", "penalty"), [((50_000, 20), None), ((50_000, 400), "l2"), ((90, 600), "l1")]
)
def test_every_loss(card, rng, loss, shape, penalty):
    X, y = correlated(rng, *shape)
    model = GDRegressor(loss, penalty=penalty, alpha=0.5, epsilon=1.0, max_iter=3000)
    expected = objective(model.fit(X, y), X, y)
    coef = model.fit(card.asarray(X), card.asarray(y)).coef_
    assert objective(model, X, y) == pytest.approx(expected, rel=1e-4)
    assert_array_equal(model.fit(card.asarray(X), card.asarray(y)).coef_, coef)


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "i4", "u1"])
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("max_iter", [2, 500])
def test_batch_descent(card, rng, dtype, order, max_iter):
    X, y = np.asarray(9 * rng.random((9000, 150)), dtype, order), rng.random(9000)
    expected = fastgd.batch_gradient_descent(X, y, max_iter=max_iter, standardize=True)
    found = fastgd.batch_gradient_descent(card.asarray(X), y, max_iter=max_iter, standardize=True)
    assert_allclose(found.theta, expected.theta, atol=1e-9)


@pytest.mark.parametrize("options", [{}, {"loss": "huber", "degree": 2}], ids=str)
def test_data_on_a_second_card_is_read_there(card, base, options):
    if card.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    weights = 1.0 + np.arange(1000) % 3
    with card.cuda.Device(1):
        X = card.asarray(base[0])
    model = GDRegressor(**options).fit(X, card.asarray(base[1]), weights)
    fitted = model.predict(X)
    assert fitted.device.id == 1
    expected = GDRegressor(**options).fit(*base, weights).predict(base[0])
    assert_allclose(fitted.get(), expected, atol=1e-4)


def test_torch_tensors_stay_torch_tensors(card, base):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    X, y = (torch.tensor(part, device="cuda", requires_grad=True) for part in base)
    model = GDRegressor().fit(X, torch.stack([y, -y], dim=1))
    fitted = model.predict(X)
    assert (type(fitted), fitted.device.type) == (torch.Tensor, "cuda")
    assert_allclose(fitted.cpu().numpy()[:, 0], GDRegressor().fit(*base).predict(base[0]))
    assert model.score(X, torch.stack([y, -y], dim=1)) > 0.999


@pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda") or "NUMBA_ENABLE_CUDASIM" in os.environ,
    reason="needs numba-cuda's compiler",
)
@pytest.mark.parametrize("d", [10, 100, 1000])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_kernel_compiles_and_stays_in_registers(monkeypatch, d, dtype):
    import numba
    from numba import cuda

    from fastgd.kernels.sums.cuda import gradient_source, products_source, shape_for

    hopper = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: hopper)
    given, double = getattr(numba, dtype), numba.float64
    signature = given[:, ::1], given[::1], double[::1], double[::1], double[:, ::1]
    ptx, _ = cuda.compile_ptx(
        gradient_source(shape_for(d, given.bitwidth // 8, True)), signature, cc=(9, 0)
    )
    assert "shfl.sync" in ptx
    assert "ld.local" not in ptx
    signature = given[:, ::1], given[:, ::1], double[::1], double[::1], double[:, :, ::1]
    ptx, _ = cuda.compile_ptx(products_source(min(11, d // 4 + 1), True), signature, cc=(9, 0))
    assert "ld.local" not in ptx

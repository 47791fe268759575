import os

import chex
import hypothesis
import jax
import pytest

import jaxquant as jq
from jaxquant._ops import native

chex.set_n_cpu_devices(2)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_default_matmul_precision", "highest")
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


def pytest_terminal_summary(terminalreporter):
    kernels = ", ".join(native.available_kernels())
    terminalreporter.write_line(
        f"JAX {jax.__version__} on {jax.default_backend()}; "
        f"CPU kernel {jq.cpu_kernel()}; kernels tested: {kernels}"
    )


def pytest_configure(config):
    native.available_kernels()  # Its notice comes once, and must not fail whichever test is first.


@pytest.fixture(params=["avx512_vnni", "avx2", "portable"], scope="module")
def kernel(request):
    """Runs a test on each CPU kernel."""
    if request.param not in native.available_kernels():
        pytest.skip(f"this machine cannot run {request.param}")
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setitem(os.environ, "JAXQUANT_CPU_KERNEL", request.param)
        jax.clear_caches()
        yield request.param
    jax.clear_caches()


@pytest.fixture
def standard_promotion():
    """For tests that run Flax or optax, which rely on it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(autouse=True, scope="module")
def free_compiled_code():
    """Thousands of live executables would run into the limit on memory mappings."""
    yield
    jax.clear_caches()

import collections
import gc
import os
import pathlib
import platform
import zlib

import chex
import hypothesis
import jax
import pytest

import jaxquant as jq
from jaxquant._ops import native

# Workers and subprocesses share a GPU, of which the first would take three quarters.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tracing makes so many objects that collecting at the usual rate takes a twentieth of the time.
gc.set_threshold(50_000)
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


def pytest_addoption(parser):
    parser.addoption(
        "--half",
        type=int,
        choices=(0, 1),
        help="run half of the cases of each test, and half of the slow and property tests",
    )


def pytest_collection_modifyitems(config, items):
    """CI gives each JAX version one half, so every case runs, and most tests on both versions."""
    if (half := config.getoption("half")) is None:
        return
    groups = collections.defaultdict(list)
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        slow = item.get_closest_marker("once") or item.get_closest_marker("pretrained")
        slow = slow or hypothesis.is_hypothesis_test(getattr(item, "function", None))
        groups[None if slow else item.nodeid.partition("[")[0]].append(item)
    dropped = {item for group in groups.values() if len(group) > 1 for item in group[half::2]}
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_configure(config):
    native.available_kernels()  # Its notice comes once, and must not fail whichever test is first.


KERNELS = ["neon"] if platform.machine() in ("aarch64", "arm64") else ["avx512_vnni", "avx2"]
ACCELERATORS = [] if jax.default_backend() == "cpu" else [jax.default_backend()]


@pytest.fixture(params=[*KERNELS, "portable", *ACCELERATORS], scope="module")
def kernel(request):
    """Runs a test on each CPU kernel, and on the accelerator if there is one."""
    if request.param in ACCELERATORS:
        yield request.param
        return
    if request.param not in native.available_kernels():
        pytest.skip(f"this machine cannot run {request.param}")
    # Compiled code keeps its kernel.
    forget = jax.clear_caches if request.param != jq.cpu_kernel() else lambda: None
    with pytest.MonkeyPatch.context() as patch, jax.default_device(jax.devices("cpu")[0]):
        patch.setitem(os.environ, "JAXQUANT_CPU_KERNEL", request.param)
        forget()
        yield request.param
    forget()


@pytest.fixture
def standard_promotion():
    """For tests that run Flax or optax, which rely on it."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture(autouse=True, scope="module")
def free_compiled_code():
    """Modules share compiled code, but leave the next most of Linux's 65,530 memory mappings."""
    yield
    mappings = pathlib.Path("/proc/self/maps")
    if not mappings.exists() or mappings.read_bytes().count(b"\n") > 20_000:
        jax.clear_caches()

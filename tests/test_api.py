"""What was released must keep working: public_api.txt may gain lines and options, and lose none."""

import inspect
import pathlib
import subprocess
import sys

import pytest

import jaxquant as jq
from jaxquant._lift.interpreter import Use
from jaxquant._model.qat import QatFunction
from jaxquant._model.report import LayerReport, Report

# Users meet these as results, so their attributes are public and their constructors are not.
RESULTS = {
    "qat()": QatFunction,
    "compare()": Report,
    "compare().layers[]": LayerReport,
    "explain()[]": Use,
}


def signature(fn):
    found = inspect.signature(fn)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values()]
    return str(found.replace(parameters=bare, return_annotation=found.empty))


def members(name, cls):
    for member in sorted({*dir(cls), *getattr(cls, "__dataclass_fields__", ())}):
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}{signature(value) if inspect.isroutine(value) else ''}"


def surface():
    for module in (jq, jq.nnx, jq.linen):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name + ("" if value is jq.QArray else signature(value))
            if inspect.isclass(value):
                yield from members(name, value)
    for name, cls in RESULTS.items():
        yield from members(f"jaxquant.{name}", cls)


def test_the_public_names_and_signatures():
    pinned = pathlib.Path(__file__).with_name("public_api.txt").read_text().splitlines()
    assert list(surface()) == pinned
    assert {name for name in vars(jq) if name[0] != "_"} == {*jq.__all__, "nnx", "linen"}


def test_importing_starts_no_backend_and_needs_only_jax():
    script = """
import sys, jax
before = {name.partition(".")[0] for name in sys.modules}
import jaxquant
after = {name.partition(".")[0] for name in sys.modules}
print(*sorted(after - before - sys.stdlib_module_names))
jax.config.update("jax_num_cpu_devices", 3)  # An error once a backend has started.
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.stdout.split(), done.stderr) == (["jaxquant"], "")


@pytest.mark.parametrize("name", ["nnx", "linen"])
def test_without_flax_the_error_says_what_to_install(name, monkeypatch):
    for module in [m for m in sys.modules if m.partition(".")[0] == "flax"] + ["flax"]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"jaxquant.{name}", raising=False)
    monkeypatch.delitem(vars(jq), name, raising=False)
    with pytest.raises(ImportError, match="pip install flax"):
        getattr(jq, name)


def test_with_a_flax_that_does_not_fit_jax_the_error_says_what_to_install(tmp_path):
    (tmp_path / "flax.py").write_text("from jax.tree_util import a_removed_name")
    script = "import sys, jaxquant as jq; sys.path.insert(0, sys.argv[1]); jq.nnx"
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    error = done.stderr.splitlines()[-1]
    assert all(part in error for part in ("this JAX", "a_removed_name", "pip install flax"))

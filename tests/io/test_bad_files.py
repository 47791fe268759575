import copy
import errno
import json
import os
import pathlib
import random
import resource
import signal
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close, assert_same_bits, decoded

import jaxquant as jq

VERSION_1 = pathlib.Path(__file__).with_name("version_1.safetensors")
WHOLE = VERSION_1.read_bytes()
LENGTH = int.from_bytes(WHOLE[:8], "little")
HEADER, DATA = json.loads(WHOLE[8 : 8 + LENGTH]), WHOLE[8 + LENGTH :]
TREE = json.loads(HEADER["__metadata__"]["jaxquant.tree"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def written(path, header=HEADER, tree=TREE, version="1", data=DATA):
    text = tree if isinstance(tree, str) else json.dumps(tree)
    metadata = {"jaxquant.format_version": version, "jaxquant.tree": text}
    header = json.dumps(header | {"__metadata__": metadata}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


@pytest.mark.parametrize("size", [0, 5, 8, 100, 8 + LENGTH, len(WHOLE) - 1])
def test_a_truncated_file(path, size):
    path.write_bytes(WHOLE[:size])
    with pytest.raises(ValueError, match=f"model.safetensors: it is truncated: it has {size:,} "):
        jq.load(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "2"}, "version is '2'.*Upgrade jaxquant"),
        ({"data": DATA + b"x"}, "1 bytes follow"),
        ({"tree": "{"}, "not valid JSON"),
        ({"tree": '{"list":[' * 70 + "]}" * 70}, "limit of 64"),
        ({"tree": "[" * 10**6}, "limit of nesting"),
        ({"tree": {"list": []}}, "no place for the tensors"),
        ({"header": {}, "data": b""}, "is missing"),
    ],
)
def test_a_bad_header(path, change, message):
    with pytest.raises(ValueError, match=message):
        jq.load(written(path, **change))


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ((2**60).to_bytes(8, "little") + b"{}", "past the limit of 33,554,432"),
        (b"PK\x03\x04 a zip archive", "not a safetensors file"),
        (b"GGUF\x03\0\0\0\0\0", "load_gguf"),
    ],
)
def test_another_kind_of_file(path, start, message):
    path.write_bytes(start)
    with pytest.raises(ValueError, match=message):
        jq.load(path)


@pytest.mark.parametrize(
    "change",
    [
        {"shape": [64, 4]},
        {"packed_axis": 1},
        {"packed_axis": None},
        {"static": True},
        {"scheme": {"dtype": "int8", "reduce_axis": 0}},
        *({"scheme": x} for x in ({"group_size": 8}, {"symmetric": True}, {"reduce_axis": 1})),
    ],
    ids=str,
)
def test_metadata_that_disagrees_with_the_tensors(path, change):
    tree = copy.deepcopy(TREE)
    record = dict(tree["dict"])["w4"]["qarray"]
    record |= change | {"scheme": record["scheme"] | change.get("scheme", {})}
    with pytest.raises(ValueError, match=r"at 'w4', .*damaged"):
        jq.load(written(path, tree=tree))


def test_a_zero_point_beyond_its_type(path):
    start = HEADER["w4.zero_point"]["data_offsets"][0]
    with pytest.raises(ValueError, match="beyond int4"):
        jq.load(written(path, data=DATA[:start] + b"\x40" + DATA[start + 1 :]))


def mutated(tree, chance):
    """A copy with one item removed, or replaced by an odd value or by one from elsewhere."""
    tree, places = copy.deepcopy(tree), []
    pending = [tree]
    for node in pending:
        for key in node if isinstance(node, dict) else range(len(node)):
            places.append((node, key))
            pending += [node[key]] * isinstance(node[key], dict | list)
    (node, key), (other, other_key) = chance.choice(places), chance.choice(places)
    odd = [None, True, -1, 0, 1, 3, 2**31, 2**70, 0.5, float("nan"), "", "uint4", "U8", [], {}, [0]]
    if chance.random() < 0.15:
        del node[key]
    else:
        node[key] = copy.deepcopy(chance.choice([chance.choice(odd), other[other_key]]))
    return tree


def test_fuzzed_metadata_is_refused_or_gives_sound_arrays(path):
    chance, refused, seen = random.Random(0), 0, set()
    for _ in range(int(os.environ.get("FUZZ_CASES", 1500))):
        part, original = chance.choice([("header", HEADER), *[("tree", TREE)] * 3])
        written(path, **{part: mutated(original, chance)})
        if chance.random() < 0.1:
            data = bytearray(WHOLE)
            data[chance.randrange(8 + LENGTH)] = chance.randrange(256)
            path.write_bytes(data)
        try:
            tree = jq.load(path)
        except ValueError as error:
            assert str(error).startswith(f"Cannot load {path}: ")
            refused += 1
            continue
        for q in jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, jq.QArray)):
            if not isinstance(q, jq.QArray) or (kind := (repr(q), q.shape, q._meta)) in seen:
                continue
            seen.add(kind)
            if q.ndim == 2 and q._meta.activation is None:
                x = jnp.ones((2, q.shape[0]), q.dtype)
                assert_close(jq.matmul(x, q), decoded(x) @ decoded(q.dequantize()), 0.02)
    assert refused > 1000 and len(seen) > 10


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(path):
    jq.save(path, earlier := {"w": jnp.ones(3)})
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="nothing was saved") as error:
            jq.save(path, np.ones(1 << 20, np.float32))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert error.value.errno == errno.EFBIG and list(path.parent.iterdir()) == [path]
    assert_same_bits(jq.load(path), earlier)


def test_a_kill_in_the_middle_leaves_the_earlier_file(path):
    jq.save(path, earlier := {"w": jnp.ones(3)})
    # By default this signal ends the process, in the write that passes the limit.
    script = f"""
import resource, signal, numpy as np, jaxquant as jq
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
jq.save({str(path)!r}, np.ones(1 << 20, np.float32))
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGXFSZ
    assert_same_bits(jq.load(path), earlier)


def test_saving_through_a_link_keeps_the_link_and_the_permissions(path):
    path.touch(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    jq.save(link, 5)
    assert link.is_symlink() and jq.load(path) == 5 and path.stat().st_mode & 0o777 == 0o600


def test_what_cannot_be_saved_is_named(path):
    q, deep = jq.quantize(jnp.ones(4)), []
    for _ in range(70):
        deep = [deep]
    for tree, message in [
        ({"a": [object()]}, "'a/0': it is a object"),
        ({"a": {1.5: 0}}, "key 1.5 in 'a'"),
        ({"a": np.array(["x"])}, "'a'.*dtype"),
        ({"q": jax.eval_shape(lambda: q)}, "'q': it holds no values"),
        ({"q": jax.tree.map(lambda x: x.astype("bfloat16"), q)}, "'q'.*cast separately"),
        (deep, "limit of 64"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            jq.save(path, tree)
    with pytest.raises(TypeError, match="first argument must be the file's path"):
        jq.save(q, path)
    with pytest.raises(FileNotFoundError, match="Create it first"):
        jq.save(path / "inside", q)
    with pytest.raises(ValueError, match="is not a file"):
        jq.save(path.parent, q)
    assert not list(path.parent.iterdir())

"""The other implementations of one layer. Each gives a function that runs it on its next weight."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import onnx
import onnxruntime
import qwix

import jaxquant as jq
from measuring import THREADS, call_next, copies, copy_count

Runner = Callable[[np.ndarray], Callable[[], Any]]


def jitted(fn: Callable[..., Any], weight: Any) -> Runner:
    weights, compiled = copies(weight), jax.jit(fn)
    return lambda x: functools.partial(call_next, compiled, weights, jax.numpy.asarray(x))


def with_qwix(w: jax.Array, summed: int, int8_inputs: bool) -> Runner:
    def layer(w: Any, x: jax.Array) -> jax.Array:
        x = qwix.quantize(x, "int8", channelwise_axes=[0]) if int8_inputs else x
        return qwix.dot_general(x, w, (((1,), (summed,)), ((), ())))

    return jitted(layer, qwix.quantize(w, "int8", channelwise_axes=[1 - summed]))


def _session(operator: str, weights: dict[str, Any], **attributes: Any) -> Runner:
    """A session for each copy of the weight. Like a model's layers, they share threads and memory.

    With an arena each, they would be timed while they first touch its pages.
    """
    count = copy_count(sum(w.nbytes for w in weights.values()))
    floats = lambda name: onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)
    tensors = [onnx.numpy_helper.from_array(w, name) for name, w in weights.items()]
    node = onnx.helper.make_node(
        operator, ["x", *weights], ["y"], domain="com.microsoft", **attributes
    )
    graph = onnx.helper.make_graph([node], "layer", [floats("x")], [floats("y")], tensors)
    versions = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.use_per_session_threads = False
    options.add_session_config_entry("session.use_env_allocators", "1")
    sessions = itertools.cycle([onnxruntime.InferenceSession(model, options) for _ in range(count)])

    def runner(x: np.ndarray) -> Callable[[], Any]:
        run = lambda: next(sessions).run(None, {"x": x})[0]
        for _ in range(count):  # A session plans its memory when it first meets a shape.
            run()
        return run

    return runner


def with_dynamic_quantize_matmul(w: jax.Array) -> Runner:
    """`w` is (in, out). ONNX Runtime repacks it, so it has no orientation."""
    q = jq.quantize(w, jq.Scheme(reduce_axis=0))
    return _session(
        "DynamicQuantizeMatMul", {"w": np.asarray(q.values), "scale": np.asarray(q.scale[0])}
    )


def with_matmul_nbits(w: jax.Array, int8_inputs: bool) -> Runner:
    """Affine 4-bit codes in groups of 32."""
    k, n = w.shape
    q = jq.quantize(w.T, jq.Scheme("uint4", symmetric=False, reduce_axis=1, group_size=32))

    def pairs(codes: Any, unit: int) -> np.ndarray:
        codes = np.pad(codes, ((0, 0), (0, -codes.shape[1] % unit)))
        return codes[:, ::2] | codes[:, 1::2] << 4

    weights = {
        "w": pairs(q.int_repr(), 32).reshape(n, -1, 16),
        "scale": np.asarray(q.scale),
        "zero": pairs(q.zero_point, 2),
    }
    level = 4 if int8_inputs else 0
    return _session("MatMulNBits", weights, K=k, N=n, bits=4, block_size=32, accuracy_level=level)


onnxruntime.set_global_thread_pool_sizes(THREADS, 1)
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    None,
)

"""Builds an ONNX graph whose weights go into a separate file, which ONNX Runtime maps into memory."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx
from onnx import helper, numpy_helper

type Operand = str | np.ndarray | list[int] | float  # a node's output by name, or a constant

MAX_INLINE_BYTES = 1024  # shapes and axes must be in the graph itself, for shape inference
WEIGHT_ALIGNMENT_BYTES = 64
MAX_PAIR_SUM = 128  # 255 * 128 fits in an int16
MIN_SCALE = 1e-12  # avoids dividing an all-zero row or column by zero


def quantize_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return float `weights` (inputs, outputs) as int8, and the float32 scale of each column.

    Without VNNI, x86 sums the uint8-by-int8 products of rows 2i and 2i + 1 in a saturating int16. The scales
    bound each such pair of weights by `MAX_PAIR_SUM`, so no input can saturate it.
    """
    pair_sums = weights[:-1:2] + weights[1::2]
    scales = np.maximum(
        np.abs(weights).max(axis=0) / 127,
        np.abs(pair_sums).max(axis=0) / (MAX_PAIR_SUM - 1),  # rounding two weights adds at most 1
    ).clip(MIN_SCALE)
    return np.rint(weights / scales).astype(np.int8), scales


class GraphBuilder:
    """Collects nodes, and appends their large constants to the open `weights_file`."""

    def __init__(self, weights_file: BinaryIO) -> None:
        self._weights_file = weights_file
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def add_node(self, operator: str, *operands: Operand, **attributes: Any) -> str:
        """Add `operator`, which may have a domain as its prefix, and return the name of its output."""
        return self.add_multi_output_node(operator, 1, *operands, **attributes)[0]

    def add_multi_output_node(
        self, operator: str, output_count: int, *operands: Operand, **attributes: Any
    ) -> list[str]:
        """Like `add_node`, but return the names of `output_count` outputs."""
        domain, _, operator = operator.rpartition(".")
        inputs = [item if isinstance(item, str) else self._add_constant(item) for item in operands]
        outputs = [f"n{len(self._nodes)}_{index}" for index in range(output_count)]
        self._nodes.append(helper.make_node(operator, inputs, outputs, domain=domain, **attributes))
        return outputs

    def add_linear(self, rows: str, weights: np.ndarray, bias: np.ndarray, is_quantized: bool) -> str:
        """Add `rows @ weights + bias`. If `is_quantized`, each of `rows` is scaled to its own 8-bit range.

        A single range for all rows fails, because a few tokens have far larger activations than the rest.
        """
        node = self.add_node
        if not is_quantized:
            return node("Gemm", rows, weights, bias)
        zero_point = np.array(128, np.uint8)
        peaks = node("Max", node("ReduceMax", rows, [1]), node("Neg", node("ReduceMin", rows, [1])))
        row_scales = node("Add", node("Div", peaks, 127.0), MIN_SCALE)
        flat_scales = node("Reshape", row_scales, [-1])
        zero_points = node("Expand", zero_point, node("Shape", flat_scales))
        codes = node("QuantizeLinear", rows, flat_scales, zero_points, axis=0)
        weight_codes, column_scales = quantize_weights(weights)
        products = node(
            "com.microsoft.MatMulIntegerToFloat", codes, weight_codes, 1.0, column_scales, zero_point
        )
        return node("Add", node("Mul", products, row_scales), bias)

    def save(self, path: Path, input_dtype: np.dtype, input_shape: tuple[int, ...], output: str) -> None:
        """Write the graph to `path`. It computes the float32 `output` from a tensor named "input"."""
        input_type = helper.np_dtype_to_tensor_dtype(input_dtype)
        graph = helper.make_graph(
            self._nodes,
            path.stem,
            [helper.make_tensor_value_info("input", input_type, input_shape)],
            [helper.make_tensor_value_info(output, onnx.TensorProto.FLOAT, None)],
            self._constants,
        )
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        path.write_bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())

    def _add_constant(self, value: np.ndarray | list[int] | float) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        name = f"c{len(self._constants)}"
        if array.nbytes <= MAX_INLINE_BYTES:
            tensor = numpy_helper.from_array(array, name)
        else:
            file = self._weights_file
            file.write(bytes(-file.tell() % WEIGHT_ALIGNMENT_BYTES))
            tensor = onnx.TensorProto(
                name=name,
                dims=array.shape,
                data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
                data_location=onnx.TensorProto.EXTERNAL,
            )
            extent = {"location": Path(file.name).name, "offset": file.tell(), "length": array.nbytes}
            for key, item in extent.items():
                tensor.external_data.add(key=key, value=str(item))
            file.write(array.tobytes())
        self._constants.append(tensor)
        return name

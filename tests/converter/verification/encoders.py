"""Small transformers in ONNX text, for the tests of the references."""

import numpy as np
import onnx
from onnxruntime import quantization

from tests.support import parse_model

POSITION_COUNT = 200
_LAYER = """q# = MatMul(x#, wq)  v# = MatMul(x#, wv)  k# = Transpose <perm = [0, 2, 1]> (x#)  scores# = MatMul(q#, k#)
    logits# = Add(scores#, bias)  weights# = Softmax(logits#)  context# = MatMul(weights#, v#)
    projected# = MatMul(context#, wo)  sum# = Add(projected#, x#)  x@ = LayerNormalization(sum#, gain) """
TOKENS = "y = Identity(hidden)"
MASKED_SUM = """column = Unsqueeze(flags, axis_2)  kept = Mul(hidden, column)
    y = ReduceSum <keepdims = 0> (kept, axis_1)"""


def add_random_weights(model, **shapes):
    """Add to `model` a seeded float initializer for each name in `shapes`, and return it."""
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = random.standard_normal(shape, np.float32) / (shape[0] ** 0.5 if name.startswith("w") else 1)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def build_encoder(head=TOKENS, layer_count=2, width=16, mask_value=-3e38):
    """Return a causal encoder with a position table, and `layer_count` layers of `width` features.

    `head` computes `y` from `hidden`. `mask_value` is the bias of a masked key.
    """
    layers = "".join(_LAYER.replace("#", str(index)).replace("@", str(index + 1)) for index in range(layer_count))
    model = parse_model(f"""g (int64[b, t] ids, int64[b, t] mask) => (float[] y)
        <float zero = {{0}}, float mask_value = {{{mask_value}}}, int64 start = {{0}}, int64 step = {{1}},
        int64[1] axis_1 = {{1}}, int64[1] axis_2 = {{2}}, int64[2] rows = {{-1, {width}}}> {{
        shape = Shape(ids)  length = Gather(shape, step)  positions = Range(start, length, step)
        words = Gather(table, ids)  offsets = Gather(position_table, positions)  x0 = Add(words, offsets)
        flags = Cast <to = 1> (mask)  is_real = Cast <to = 9> (mask)  is_key = Unsqueeze(is_real, axis_1)
        queries = Unsqueeze(positions, axis_1)  is_earlier = LessOrEqual(positions, queries)
        is_unmasked = And(is_key, is_earlier)  bias = Where(is_unmasked, zero, mask_value)
        {layers}  hidden = Identity(x{layer_count})  {head}
    }}""")
    matrices = dict.fromkeys(("wq", "wv", "wo"), (width, width))
    add_random_weights(model, table=(50, width), position_table=(POSITION_COUNT, width), gain=(width,), **matrices)
    return onnx.shape_inference.infer_shapes(model)


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self):
        mask = (np.arange(12) < np.array([[12], [7], [3]])).astype(np.int64)
        self.batches = iter([{"ids": np.random.default_rng(0).integers(0, 50, mask.shape), "mask": mask}])

    def get_next(self):
        return next(self.batches, None)


def quantize_model(model, output_directory, scheme, operators=None, dtype="QInt8"):
    """Quantize `model` in `output_directory`, and return the result.

    `scheme` is "dynamic", "dynamic attention", "QDQ" or "QOperator". The last two quantize `operators` to `dtype`.
    """
    float_path, path = output_directory / "float.onnx", output_directory / "quantized.onnx"
    onnx.save(model, float_path)
    if scheme.startswith("dynamic"):
        options = {"MatMulConstBOnly": scheme == "dynamic"}
        quantization.quantize_dynamic(float_path, path, ["MatMul"], extra_options=options)
    else:
        types = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType[dtype])
        quant_format = quantization.QuantFormat[scheme]
        quantization.quantize_static(float_path, path, _CalibrationReader(), quant_format, operators, **types)
    return onnx.load(path)

"""Builds small transformer encoders from options, with inputs that include unusual masks and padding."""

from dataclasses import dataclass

import numpy as np
import onnx

from tests.support import parse_model

FLOAT32_MIN = float(np.finfo(np.float32).min)
VOCABULARY_SIZE, MAX_LENGTH, WIDTH = 20, 16, 8
_CONSTANTS = """float one = {1}, float two = {2}, float zero = {0}, float epsilon = {1e-5}, float scale = {0.5},
    int64 index0 = {0}, int64 index1 = {1}, int64[1] axis0 = {0}, int64[1] axis1 = {1}, int64[1] axis2 = {2},
    int64[2] axes12 = {1, 2}, int64[4] split_shape = {0, 0, 2, 4}, int64[3] joined_shape = {0, 0, 8}"""
_POSITIONS = """shape = Shape(mask)  length = Gather(shape, index1)  columns = Range(index0, length, index1)
    rows = Unsqueeze(columns, axis1)  causal = LessOrEqual(columns, rows)  positions = Expand(columns, shape)
    key_mask = Unsqueeze(mask, axes12)  token_mask = Unsqueeze(mask, axis2)  token_flags = Cast <to = 1> (token_mask)"""
EMBEDDINGS = {
    "ids": ("int64[b, t] ids", "x = Gather(table, ids)"),
    "ids and positions": ("int64[b, t] ids", "e = Gather(table, ids)  p = Gather(offsets, columns)  x = Add(e, p)"),
    "ids times mask": ("int64[b, t] ids", "e = Gather(table, ids)  x = Mul(e, token_flags)"),
    "ids and features": ("int64[b, t] ids, float[b, t, 8] features", "e = Gather(table, ids)  x = Add(e, features)"),
    "ids and gains": (
        "int64[b, t] ids, float[b, t] gains",
        "e = Gather(table, ids)  g = Unsqueeze(gains, axis2)  x = Mul(e, g)",
    ),
    "float features": ("float[b, t, 8] features", "x = Identity(features)"),
    "integer features": ("int32[b, t, 8] features", "x = Cast <to = 1> (features)"),
}
# In the templates, IN and OUT are the input and the output, and $ makes a name unique.
NORMALIZATIONS = {
    "none": "OUT = Identity(IN)",
    "layer": "OUT = LayerNormalization(IN, gain)",
    "layer without epsilon": "OUT = LayerNormalization <epsilon = 0.0> (IN, gain)",
    "rms": """square$ = Pow(IN, two)  mean$ = ReduceMean(square$, axis2)  sum$ = Add(mean$, epsilon)
        root$ = Sqrt(sum$)  inverse$ = Div(one, root$)  unit$ = Mul(IN, inverse$)  OUT = Mul(gain, unit$)""",
    "l2": "norm$ = ReduceL2(IN, axis2)  OUT = Div(IN, norm$)",
}
_KEEP = "flags = Cast <to = 9> (key_mask)  keep = And(flags, PATTERN) "
_SOFTMAX = """transposed$ = Transpose <perm = [0, 1, 3, 2]> (key$)  product$ = MatMul(query$, transposed$)
    scores$ = Mul(product$, scale)  %s  weights$ = Softmax(masked$)  context$ = MatMul(weights$, value$)"""
_ADDED = """flags = Cast <to = 1> (key_mask)  inverse = Sub(one, flags)  key_bias = Mul(inverse, mask_value)
    bias = Where(PATTERN, key_bias, mask_value)"""
# The nodes that all layers share, and those of each layer.
MASKINGS = {
    "added": (_ADDED, _SOFTMAX % "masked$ = Add(scores$, bias)"),
    "selected": (_KEEP, _SOFTMAX % "masked$ = Where(keep, scores$, mask_value)"),
    "guarded": (
        _ADDED,
        (_SOFTMAX % "masked$ = Add(scores$, bias)").replace(
            "weights$ = Softmax(masked$)",
            "raw$ = Softmax(masked$) nan$ = IsNaN(raw$) weights$ = Where(nan$, zero, raw$)",
        ),
    ),
    "operator": (_ADDED, "context$ = Attention(query$, key$, value$, bias)"),
    "boolean operator": (_KEEP, "context$ = Attention(query$, key$, value$, keep)"),
}
PATTERNS = {
    "keys": "pattern = GreaterOrEqual(rows, index0)",
    "causal": "pattern = Identity(causal)",
    "keys and queries": "query_mask = Unsqueeze(token_mask, axis1)  pattern = Cast <to = 9> (query_mask)",
}
ROTATIONS = {
    "none": ("OUT = Identity(IN)", "OUT = Identity(IN)"),
    "rank 3": ("OUT = RotaryEmbedding <num_heads = 2> (IN, cos, sin, positions)", "OUT = Identity(IN)"),
    "rank 4": ("OUT = Identity(IN)", "OUT = RotaryEmbedding <interleaved = 1> (IN, cos, sin, positions)"),
}
POOLINGS = {
    "first token": "y = Gather <axis = 1> (IN, index0)",
    "masked sum": "kept = Mul(IN, token_flags)  y = ReduceSum <keepdims = 0> (kept, axis1)",
    "selected sum": """real = Cast <to = 9> (token_mask)  kept = Where(real, IN, zero)  squashed = Tanh(kept)
        y = ReduceSum <keepdims = 0> (squashed, axis1)""",
    "none": "y = Identity(IN)",
}


def _instantiate(template, source, result):
    return template.replace("$", f"_{result}").replace("IN", source).replace("OUT", result) + "\n"


@dataclass(frozen=True)
class Transformer:
    embedding: str = "ids"
    normalization: str = "layer"
    masking: str = "added"
    pattern: str = "keys"
    rotation: str = "none"
    pooling: str = "first token"
    mask_type: str = "int64"
    mask_value: float = -1e4
    layer_count: int = 1
    opset: int = 23
    weight_scale: float = 0.3
    padding_row: float | None = None  # fills the embedding of id 0, or else that of the last position

    def _write_layer(self, source, result):
        text = _instantiate(NORMALIZATIONS[self.normalization], source, f"normal_{result}")
        for name in ("query", "key", "value"):
            before, after = ROTATIONS["none" if name == "value" else self.rotation]
            text += f"{name}0$ = MatMul(normal$, {name}_weights) " + _instantiate(before, f"{name}0$", f"{name}1$")
            text += f"{name}2$ = Reshape({name}1$, split_shape)  {name}3$ = Transpose <perm = [0, 2, 1, 3]> ({name}2$) "
            text += _instantiate(after, f"{name}3$", f"{name}$")
        text += f"""{MASKINGS[self.masking][1]}  swapped$ = Transpose <perm = [0, 2, 1, 3]> (context$)
            joined$ = Reshape(swapped$, joined_shape)  projected$ = MatMul(joined$, output_weights)
            activated$ = Gelu(projected$)  OUT = Add(activated$, IN)"""
        return _instantiate(text, source, result)

    def build(self, seed=0):
        inputs, embedding = EMBEDDINGS[self.embedding]
        names = ["x", *(f"hidden{index}" for index in range(self.layer_count))]
        body = [_POSITIONS, embedding, PATTERNS[self.pattern], MASKINGS[self.masking][0].replace("PATTERN", "pattern")]
        body += [*map(self._write_layer, names, names[1:]), POOLINGS[self.pooling].replace("IN", names[-1])]
        output = "float[b, t, 8] y" if self.pooling == "none" else "float[b, 8] y"
        text = f"g ({inputs}, {self.mask_type}[b, t] mask) => ({output}) <{_CONSTANTS}> {{ {' '.join(body)} }}"
        model, rng = parse_model(text, self.opset), np.random.default_rng(seed)
        angles = rng.normal(size=(MAX_LENGTH, 2))
        arrays = {
            f"{name}_weights": rng.normal(0, self.weight_scale if name in ("query", "key") else 0.3, (WIDTH, WIDTH))
            for name in ("query", "key", "value", "output")
        }
        arrays |= {"table": rng.normal(size=(VOCABULARY_SIZE, WIDTH)), "gain": rng.normal(1, 0.1, WIDTH)}
        arrays |= {"offsets": rng.normal(size=(MAX_LENGTH, WIDTH)), "cos": np.cos(angles), "sin": np.sin(angles)}
        if self.padding_row is not None:
            name, row = ("offsets", -1) if self.embedding == "ids and positions" else ("table", 0)
            arrays[name][row] = self.padding_row
        for name, array in (arrays | {"mask_value": self.mask_value}).items():
            if name in text:
                model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array, np.float32), name))
        return model

    def make_feeds(self, mask, padding=0.0, seed=0):
        """Return random inputs that hold `padding`, or id 0, wherever `mask` is zero."""
        rng, declaration, is_real = np.random.default_rng(seed), EMBEDDINGS[self.embedding][0], mask != 0
        features = np.where(is_real[..., None], rng.normal(size=(*mask.shape, WIDTH)), padding)
        if "int32" in declaration:
            features = np.nan_to_num(features * 2).clip(-(2**30), 2**30).astype(np.int32)
        arrays = {
            "ids": rng.integers(1, VOCABULARY_SIZE, mask.shape) * is_real,
            "gains": np.where(is_real, 1, padding).astype(np.float32),
            "features": features if "int32" in declaration else features.astype(np.float32),
        }
        mask = mask.astype({"float": np.float32}.get(self.mask_type, self.mask_type))
        return {name: array for name, array in arrays.items() if name in declaration} | {"mask": mask}

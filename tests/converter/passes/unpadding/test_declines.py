"""Each decline of --unpad names its node and its cause."""

import pytest

import onnxmask
from tests.converter.passes.unpadding.test_forms import build_contrib_model
from tests.converter.passes.unpadding.test_search import ADDITIVE_MASKING, ENDINGS, build_layer, get_decline_reasons
from tests.support import parse_model, to_proto


def build_single_node(node):
    return parse_model(f"g (float[b, t] x) => (float[b, t] y) {{ y = {node} }}")


def build_bare_attention(width):
    return parse_model(f"""g (float[b, t, {width}] x, float[b, 1, t] bias) => (float[b, t, {width}] y) {{
        k = Transpose <perm = [0, 2, 1]> (x)  s = MatMul(x, k)  m = Add(s, bias)  p = Softmax(m)
        y = MatMul(p, x) }}""")


CAUSES = {
    "the model has no attention": lambda: build_single_node("Relu(x)"),
    "node 'y' (Softmax) is not an attention": lambda: build_single_node("Softmax(x)"),
    "no graph input masks the keys of node 'p' (Softmax)": lambda: build_layer(
        "y = ReduceMean <keepdims = 0> (h, second)", masking="masked = Add(scores, one)"
    ),
    "no tensor before node 'p' (Softmax) is known to be [batch, tokens, features]": lambda: build_bare_attention("d"),
    "no matrix product with weights runs on the tokens of node 'p'": lambda: build_bare_attention(8),
    "the mask of node 'p' (Softmax) is the same for every key": lambda: build_layer(
        masking="rows = Unsqueeze(mask, third)  f = Cast <to = 1> (rows)  masked = Add(scores, f)"
    ),
    "already converted for the fast target": lambda: to_proto(
        onnxmask.convert(build_layer(), "fast", verify=False, skip=["unpad"])
    ),
    "(com.microsoft::MultiHeadAttention) cannot be decomposed: it uses onnxruntime's own key-value cache": lambda: (
        build_contrib_model(
            "context, keys, values = com.microsoft.MultiHeadAttention <num_heads = 2> "
            '(q, k, x, "", flags, "", past, past)',
            ", float[b, 2, n, 4] past",
        )
    ),
    "(ReduceMean) reads padded tokens: it reduces the token axis without the mask": lambda: build_layer(
        "y = ReduceMean <keepdims = 0> (h, second)"
    ),
    "(Softmax) reads padded tokens: it moves or combines elements along the batch axis": lambda: build_layer(
        "n = Softmax <axis = 0> (h)  y = Gather <axis = 1> (n, zero)"
    ),
    "node 'n' (Shrink) cannot be analyzed: onnxmask has no axis map": lambda: build_layer(
        "n = Shrink(h)  " + ENDINGS["first token"].replace("(h,", "(n,")
    ),
    "node 'shifted' (Reshape) cannot be analyzed: its target shape splits": lambda: build_layer(
        masking=ADDITIVE_MASKING.replace("masked = Add(scores, bias)", "")
        + """target = Constant <value_ints = [-1, 3, 2]> ()  shifted = Reshape(scores, target)
        turned = Einsum <equation = "bqk->bkq"> (bias)  masked = Add(shifted, turned)"""
    ),
    "Set a lower one with --mask-value": lambda: build_layer(mask_value=-100),
}


@pytest.mark.parametrize("expected", CAUSES)
def test_decline_names_its_cause(expected):
    assert expected in get_decline_reasons(CAUSES[expected](), unpad=True)


def test_mask_value_option_removes_the_decline():
    assert "unpad" in onnxmask.convert(build_layer(mask_value=-100), unpad=True, mask_value=-1e9).report.applied

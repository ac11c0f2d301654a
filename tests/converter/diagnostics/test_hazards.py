"""Tests that nodes which are correct only for some inputs are reported and left unchanged."""

import pytest
import torch

import onnxmask
from tests.converter.exporting import export_function
from tests.converter.passes.unpadding.test_search import ENDINGS, build_layer
from tests.support import parse_model


def list_findings(model, kind, **options):
    findings = onnxmask.convert(model, verify=False, **options).report.findings
    return [finding for finding in findings if finding.kind == kind]


def parse_attention(lengths, attention):
    model = parse_model(
        f"""g (float[b, s, 8] x, int64[b, s] mask, int32[b, s] ids, int32[b] input_lengths,
        float[8, 24] weight, float[24] bias, float[9, 8] table, float[8] scale, int32 total)
        => (float[b, s, 8] y)
        <int64[1] axes = {{1}}, int32 zero = {{0}}, int32 one = {{1}}, int32[4] steps = {{0, 1, 2, 3}}> {{
        flags = Cast <to = 6> (mask)  {lengths}  {attention} }}""",
        24,
    )
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


SUMMED = "lengths = ReduceSum <keepdims = 0> (flags, axes)"
FUSED = "y = com.microsoft.Attention <num_heads = 2> (x, weight, bias, lengths)"


@pytest.mark.parametrize(
    ("lengths", "attention"),
    [
        (SUMMED, FUSED),
        (SUMMED, 'y = com.microsoft.MultiHeadAttention <num_heads = 2> (x, x, x, "", lengths)'),
        ("sums = ReduceSum(mask, axes)  flat = Squeeze(sums, axes)  lengths = Cast <to = 6> (flat)", FUSED),
        (
            "pad = Equal(flags, zero)  real = Not(pad)  ones = Cast <to = 6> (real) "
            "lengths = ReduceSum <keepdims = 0> (ones, axes)",
            FUSED,
        ),
        (
            'e, lengths = com.microsoft.EmbedLayerNormalization(ids, "", table, table, "", scale, scale, flags)',
            FUSED,
        ),
        (
            SUMMED + " last = Sub(lengths, one)",
            "y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1> "
            '(x, x, x, "", "", last, total)',
        ),
        (
            "lengths = ReduceSum <keepdims = 0> (mask, axes)",
            'y = Attention <q_num_heads = 2, kv_num_heads = 2> (x, x, x, "", "", "", lengths)',
        ),
    ],
)
def test_summed_mask_is_reported(lengths, attention):
    (finding,) = list_findings(parse_attention(lengths, attention), "wrong numbers")
    assert (finding.node, finding.fixed) == ("y", False)
    assert "'mask'" in finding.reason
    assert "pad on the right" in finding.why_not


@pytest.mark.parametrize(
    "lengths",
    [
        "lengths = Identity(flags)",
        "lengths = Identity(input_lengths)",
        "column = Unsqueeze(input_lengths, axes)  real = Less(steps, column)  ones = Cast <to = 6> (real) "
        "lengths = ReduceSum <keepdims = 0> (ones, axes)",
        'e, lengths = com.microsoft.EmbedLayerNormalization(ids, "", table, table, "", scale, scale)',
    ],
)
def test_unsummed_mask_and_input_lengths_are_not_reported(lengths):
    assert not list_findings(parse_attention(lengths, FUSED), "wrong numbers")


ARGUMENTS = (torch.ones(4, 3), torch.tensor([1, 1, 3]), torch.ones(3, 3))
ROW_AXES = {"x": {0: "rows"}, "a": {0: "count"}, "b": {0: "count"}}


@pytest.mark.parametrize("dynamic_axes", [None, ROW_AXES])
@pytest.mark.parametrize(
    ("forward", "opset"),
    [
        (lambda x, rows, values: x.index_put((rows,), values, accumulate=True), 11),
        (lambda x, rows, values: x.index_put((rows, rows - 1), values[:, 0], accumulate=True), 17),
        (lambda x, rows, values: x.index_put((torch.tensor([2, 2, 0]),), values, accumulate=True), 17),
        (lambda x, rows, values: x.index_add(0, rows, values), 17),
        (lambda x, rows, values: x.scatter_add(0, rows[:, None].expand(-1, 3), values), 13),
    ],
)
def test_lost_accumulation_is_reported(forward, opset, dynamic_axes):
    model = export_function(forward, ARGUMENTS, dynamic_axes, opset=opset)
    (finding,) = list_findings(model, "wrong numbers")
    assert not finding.fixed
    assert "repeated index is added only once" in finding.reason


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, rows, values: x.index_put((rows,), values),
        lambda x, rows, values: x + torch.zeros_like(x).index_put((rows,), values),
        lambda x, rows, values: x.index_put((torch.tensor([2, 1, 0]),), values, accumulate=True),
        lambda x, rows, values: x.index_put((rows[:1],), values[:1], accumulate=True),
        lambda x, rows, values: x.index_put((torch.arange(3), rows - 1), values[0], accumulate=True),
        lambda x, rows, values: x.index_put((x[:, 0].topk(3)[1],), values, accumulate=True),
        lambda x, rows, values: x.index_add(0, torch.where(x[:, 0] > 0)[0], x[x[:, 0] > 0]),
        lambda x, rows, values: x.scatter_add(0, rows[:, None].expand(-1, 3), values),
        lambda x, rows, values: values + torch.zeros_like(values).scatter(1, rows[:, None] - 1, 1.0),
    ],
)
def test_scatter_without_lost_accumulation_is_not_reported(forward):
    assert not list_findings(export_function(forward, ARGUMENTS), "wrong numbers")


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("axes", [{0: "first", 1: "second"}, {0: "first"}, {1: "second"}])
def test_length_frozen_by_multihead_attention_is_reported(axes, batch_first):
    layer = torch.nn.MultiheadAttention(16, 2, batch_first=batch_first)
    model = export_function(lambda x: layer(x, x, x)[0], (torch.ones(5, 5, 16),), {"x": axes}, modules=[layer])
    reasons = {finding.reason for finding in list_findings(model, "frozen size")}
    length_name = axes.get(int(batch_first))
    expected = f"its shape fixes the dynamic axis {length_name!r} at 5, so it fails at any other size"
    assert reasons == ({expected} if length_name else set())


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("0, 5, 8", "the dynamic axis 't' at 5"),
        ("10, 8", "the dynamic axes 'b' * 't' at 10"),
        ("0, 0, 2, 4", None),
        ("-1, 4", None),
        ("0, 2, -1", None),
    ],
)
def test_constant_reshape_is_reported_only_if_it_freezes_a_dynamic_axis(shape, expected):
    rank = shape.count(",") + 1
    model = parse_model(f"""g (float[b, t, 8] x) => (float[{", ".join("?" * rank)}] y)
        <int64[{rank}] shape = {{{shape}}}> {{ y = Reshape(x, shape) }}""")
    assert [expected in finding.reason for finding in list_findings(model, "frozen size")] == [True] * bool(expected)


def test_constant_reshape_in_a_subgraph_is_not_reported():
    model = parse_model("""g (float[t] x) => (float[?] y) <int64 four = {4}, int64[1] shape = {4}> {
        size = Size(x)  is_four = Equal(size, four)
        y = If (is_four) <then_branch = a () => (float[?] p) { p = Reshape(x, shape) },
        else_branch = b () => (float[?] q) { q = Neg(x) }> }""")
    assert not list_findings(model, "frozen size")


def format_quantize_nodes(source, target):
    return f"codes, step, offset = DynamicQuantizeLinear({source})  {target} = DequantizeLinear(codes, step, offset)"


@pytest.mark.parametrize("ending", [None, ENDINGS["first token"]])
@pytest.mark.parametrize("target", ["standard", "fast"])
def test_padding_in_a_dynamic_range_is_reported_and_unpad_fixes_it(ending, target):
    model = build_layer(ending, start="e = Gather(table, ids) " + format_quantize_nodes("e", "x"))
    (finding,) = list_findings(model, "wrong numbers", target=target)
    assert (finding.operator, finding.fixed) == ("DynamicQuantizeLinear", False)
    assert "--unpad" in finding.why_not
    assert [finding.fixed for finding in list_findings(model, "wrong numbers", target=target, unpad=True)] == [True]


def test_dynamic_range_without_padding_is_not_reported():
    pooled = build_layer("first = Gather <axis = 1> (h, zero) " + format_quantize_nodes("first", "y"))
    unmasked = build_layer(
        masking="masked = Identity(scores)", start="e = Gather(table, ids) " + format_quantize_nodes("e", "x")
    )
    assert list_findings(pooled, "wrong numbers") == list_findings(unmasked, "wrong numbers") == []

"""Sets of standard operators."""


def _parse_op_types(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPARISON_OPS = _parse_op_types("Equal Less Greater LessOrEqual GreaterOrEqual")
PREDICATE_OPS = COMPARISON_OPS | _parse_op_types("And Or Xor Not IsNaN IsInf")
# Each output element depends only on the corresponding elements of the broadcast inputs.
ELEMENTWISE_OPS = PREDICATE_OPS | _parse_op_types(
    """Abs Acos Acosh Add Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu
    Clip Cos Cosh Div Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Log Max Mean Min Mish Mod Mul
    Neg Pow Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh
    ThresholdedRelu Where"""
)
RESHAPE_OPS = _parse_op_types("Reshape Flatten Squeeze Unsqueeze Identity")
REDUCTION_OPS = _parse_op_types(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
RANDOM_OPS = _parse_op_types(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial Dropout"
)
# These operators copy or select elements, and do no arithmetic.
DATA_MOVEMENT_OPS = RESHAPE_OPS | _parse_op_types(
    """Cast CastLike Compress Concat Constant ConstantOfShape Expand Gather GatherElements GatherND Pad ScatterElements
    ScatterND Slice Split Tile TopK Transpose Trilu Unique Where"""
)
# The standard mask and fill operators, which are in onnxmask's scope.
MASK_AND_FILL_OPS = COMPARISON_OPS | _parse_op_types(
    "Where Expand ConstantOfShape NonZero Unique Compress Trilu GatherND ScatterND"
)

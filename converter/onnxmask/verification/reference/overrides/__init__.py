"""Computes the evident intent of faulty nodes. No rule is consulted, either to find such a node or to compute it."""

from onnxmask.verification.reference.override_registry import DEPENDENCY_LISTERS, NAN_REPLACEMENTS, OVERRIDES
from onnxmask.verification.reference.overrides import attention, bools, indexing, precision, sizes

OVERRIDES.extend(
    [
        attention.compute_standard_attention,
        bools.compute_with_bool_operands,
        indexing.index_by_mask,
        indexing.expand_keeping_sizes,
        indexing.fill_masked_rows,
        indexing.scatter_repeated_row,
        precision.compute_unquantized_mask,
        sizes.widen_sizes,
        sizes.reshape_empty_selection,
    ]
)
NAN_REPLACEMENTS.append(precision.compute_overflowed_mask)
DEPENDENCY_LISTERS.append(precision.list_mask_ancestors)

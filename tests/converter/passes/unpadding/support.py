"""Edge-case masks, and a comparison with the source model that computes the padded positions in NumPy."""

import numpy as np

from onnxmask.passes.unpadding.dispatch import is_dispatch
from tests.support import create_converted_sessions, create_session, run_session


def make_edge_case_masks(sequence_length, rng):
    """Return six masks: right-padded, left-padded, with holes, fully masked, unmasked, and with one token."""
    positions = np.arange(sequence_length)
    rows = [
        positions < sequence_length // 2,
        positions > sequence_length // 2,
        rng.random(sequence_length) < 0.5,
        positions < 0,
        positions >= 0,
        positions < 1,
    ]
    return np.array(rows, np.int64)


def zero_padding(x, mask, sequence_length):
    """Zero the padding of `x`: [batch, tokens, ...], or a [batch, heads, keys, size] cache whose past is kept."""
    if x.ndim == 4:
        return np.where(
            (mask != 0)[:, None, :, None] | (np.arange(mask.shape[1]) < mask.shape[1] - sequence_length)[:, None], x, 0
        )
    return np.where(mask[:, mask.shape[1] - sequence_length :, None] != 0, x, 0)


def assert_matches_source(model, batches, is_zeroed, tolerance=2e-5, reference_model=None, **options):
    """Compare the converted `model` with its source, or with `reference_model` if onnxruntime cannot run the source."""
    source, converted = create_session(reference_model or model), create_converted_sessions(model, **options)
    for feeds in batches:
        expected_outputs = run_session(source, feeds)
        if is_zeroed:
            expected_outputs = [
                zero_padding(x, feeds["mask"], next(iter(feeds.values())).shape[1]) for x in expected_outputs
            ]
        for session in converted:
            for actual, expected in zip(run_session(session, feeds), expected_outputs, strict=True):
                np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, strict=True)
                assert not (is_zeroed and actual[expected == 0].any())


def list_packed_nodes(model):
    """List the nodes of the branch that the unpadded IR `model` takes on a batch with padding."""
    (dispatch,) = filter(is_dispatch, model.graph)
    return list(dispatch.attributes["then_branch"].value)

"""Faults to inject into the code of the unpadding pass. Each function takes pytest's `monkeypatch`."""

import dataclasses

from onnxmask.passes.unpadding import search
from onnxmask.passes.unpadding.liveness import Liveness
from onnxmask.passes.unpadding.packing import Packing
from onnxmask.passes.unpadding.rewrite import RegionRewriter


def patch_result(monkeypatch, owner, name, transform):
    """Make `owner.name` return `transform(result, *arguments)`."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: transform(function(*arguments), *arguments))


def patch_attribute(monkeypatch, owner, name, transform):
    """Set the attribute `name` of each new instance of `owner` to `transform(instance, builder)`."""
    patch_result(
        monkeypatch, owner, "__init__", lambda _, self, *__: setattr(self, name, transform(self, self.builder))
    )


def mask_every_token(monkeypatch):
    patch_attribute(
        monkeypatch, Liveness, "is_real", lambda self, builder: builder.And(self.is_real, builder.Not(self.is_real))
    )


def mask_one_real_token(monkeypatch):
    def drop_token(self, builder):
        return builder.And(self.is_real, builder.Not(builder.Equal(self.token_indices, 2)))

    patch_attribute(monkeypatch, Liveness, "is_real", drop_token)


def invert_real_tokens(monkeypatch):
    patch_attribute(monkeypatch, Liveness, "is_real", lambda self, builder: builder.Not(self.is_real))


def keep_masked_tokens(monkeypatch):
    patch_attribute(
        monkeypatch, Liveness, "is_real", lambda self, builder: builder.Or(self.is_real, builder.Not(self.is_real))
    )


def swap_two_rows(monkeypatch):
    def swap(self, builder):
        return builder.Where(
            builder.Equal(self.row_indices, 1),
            2,
            builder.Where(builder.Equal(self.row_indices, 2), 1, self.row_indices),
        )

    def swap_if_present(self, builder):
        return builder.Where(
            builder.Greater(builder.gather_dim(self.token_positions), 2), swap(self, builder), self.row_indices
        )

    patch_attribute(monkeypatch, Packing, "row_indices", swap_if_present)


def drop_attention_mask(monkeypatch):
    def drop_terms(fusions, *_):
        return {node: fusion._replace(terms={}) for node, fusion in fusions.items()}

    patch_result(monkeypatch, search, "find_fusions", drop_terms)


def shift_token_indices(monkeypatch):
    patch_attribute(
        monkeypatch,
        Packing,
        "token_positions",
        lambda self, builder: builder.Max(builder.Sub(self.token_positions, 1), 0),
    )


def merge_sequences(monkeypatch):
    def merge(self, builder):
        return builder.Where(builder.Greater(self.sequence_offsets, 0), builder.gather_dim(self.token_positions), 0)

    patch_attribute(monkeypatch, Packing, "sequence_offsets", merge)


def omit_zeroed_outputs_from_report(monkeypatch):
    patch_result(
        monkeypatch,
        RegionRewriter,
        "build_replacement",
        lambda region, _: dataclasses.replace(region, zeroed_outputs=()),
    )


def limit_packed_length(monkeypatch, limit):
    """Index a table of `limit` zeros by the position in the packed sequence."""

    def add_lookup(self, builder):
        return builder.Add(
            self.token_positions, builder.Gather([0] * limit, builder.make_axis_range(self.token_positions))
        )

    patch_attribute(monkeypatch, Packing, "token_positions", add_lookup)

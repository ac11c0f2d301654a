"""Disables optional rewrites after which onnxruntime cannot load a model.

Its optimizer has bugs that depend on the structure of the graph, so even removing a consumer can expose one.
"""

from collections.abc import Callable
from dataclasses import replace

from onnxmask.graph.nodes import get_node_label
from onnxmask.logs import logger
from onnxmask.options import Options
from onnxmask.pipeline import Conversion
from onnxmask.report import Declined
from onnxmask.rewriter.registry import PASSES, RULES


def retry_without_optional_rewrites(
    failed: Conversion,
    options: Options,
    convert: Callable[[Options], Conversion],
    get_load_error: Callable[[Conversion], str | None],
) -> tuple[Conversion, Options] | None:
    """Convert again without one optional rule or, if no single one is the cause, without all of them.

    Args:
        failed: A conversion with `options` whose model may not load.
        options: The options of `failed`.
        convert: Converts the same source with other options.
        get_load_error: Returns onnxruntime's error for a conversion, or None if its model loads.

    Returns:
        A conversion that loads and its options. None if `failed` loads, or if optional rewrites are not the cause.
    """
    optional_names = [name for name, rule in RULES.items() if rule.phase.is_optional]
    optional_names += [
        name for name, graph_pass in PASSES.items() if not graph_pass.is_requested(failed.rewriter.config)
    ]
    applied_nodes = {step.rule.name: step.node for step in failed.rewriter.steps if step.rule.name in optional_names}
    if not applied_nodes or (error := get_load_error(failed)) is None:
        return None

    logger.info("retrying without optional rewrites, since the result does not load: %s", error)

    def convert_without(names: list[str]) -> tuple[Conversion, Options] | None:
        reduced_options = replace(options, skip=(*options.skip, *names))
        conversion = convert(reduced_options)
        if get_load_error(conversion) is not None:
            return None
        reason = f"the result would not load ({error})"
        conversion.report.declined += [
            Declined(reason, rule=name, node=get_node_label(applied_nodes[name]))
            for name in names
            if name in applied_nodes
        ]
        return conversion, reduced_options

    without_all = convert_without(optional_names)
    return without_all and next(filter(None, (convert_without([name]) for name in applied_nodes)), without_all)

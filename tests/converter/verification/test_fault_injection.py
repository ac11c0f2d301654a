"""Of the injected faults that change an output, at least 99% are a mismatch, and none is reported as verified."""

import os

import pytest

from tests.converter.rules.test_every_rule import CASES
from tests.converter.verification.fault_injection import FaultCounter, create_zero_inputs, generate_variations
from tests.support import MODELS, parse_model


def generate_samples(model, sizes):
    return [feeds for size in sizes for feeds in generate_variations(create_zero_inputs(model, size))]


def test_faults_in_example_models_are_detected():
    counter = FaultCounter()
    for path in sorted(MODELS.glob("*.onnx")):
        for target in ("standard", "fast"):
            counter.inject_faults(path.name, path, target, generate_samples(path, (3, 20)))
    counter.assert_detected(min_count=30)


def test_faults_in_the_output_of_each_rule_are_detected():
    counter = FaultCounter()
    for name, ((text, options), *_) in CASES.items():
        if options.keys() <= {"opset", "target", "producer"}:
            model = parse_model(text, options.get("opset", 18), producer=options.get("producer", ""))
            counter.inject_faults(
                name, model, options.get("target", "standard"), generate_samples(model, (4,)), max_count=4
            )
    counter.assert_detected(min_count=60)


@pytest.mark.skipif("ONNXMASK_CASES" not in os.environ, reason="ONNXMASK_CASES is not set to a directory of models")
@pytest.mark.parametrize("target", ["standard", "fast"])
def test_faults_in_a_model_directory_are_detected(target):
    counter = FaultCounter()
    counter.inject_in_directory(os.environ["ONNXMASK_CASES"], target)
    counter.assert_detected(min_count=1)

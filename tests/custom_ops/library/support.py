import json


def read_profiled_operators(path):
    """Return the operators that ran, from the onnxruntime profile at `path`."""
    with open(path) as file:
        return {event["args"]["op_name"] for event in json.load(file) if "op_name" in event.get("args", {})}

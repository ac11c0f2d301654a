"""Export torchvision's detectors with random weights: python models/detectors.py DIRECTORY [--full]

It needs only torchvision and onnx. A uniform gray image gives no detections, and stronger noise gives more.
"""

import argparse
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

NORMALIZATION = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}
UNTRAINED = {"weights": None, "weights_backbone": None, **NORMALIZATION}


def _make_size_arguments(size: int) -> dict[str, int]:
    return {"min_size": size, "max_size": size}


def _build_small_backbone() -> nn.Module:
    return resnet_fpn_backbone(backbone_name="resnet18", weights=None)


def _build_small_ssd() -> nn.Module:
    return detection.ssdlite320_mobilenet_v3_large(num_classes=4, **UNTRAINED)


# (model factory, image size). The small variants have a smaller backbone but the complete post-processing.
SMALL_DETECTORS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "retinanet": (
        lambda: detection.RetinaNet(_build_small_backbone(), 4, **_make_size_arguments(96), **NORMALIZATION),
        96,
    ),
    "ssd": (_build_small_ssd, 320),
    "faster_rcnn": (
        lambda: detection.FasterRCNN(
            _build_small_backbone(), 4, rpn_post_nms_top_n_test=150, **_make_size_arguments(128), **NORMALIZATION
        ),
        128,
    ),
}
FULL_DETECTORS: dict[str, tuple[Callable[[], nn.Module], int]] = {
    "retinanet": (lambda: detection.retinanet_resnet50_fpn(**_make_size_arguments(320), **UNTRAINED), 320),
    "ssd": (lambda: detection.ssd300_vgg16(**UNTRAINED), 300),
    "faster_rcnn": (lambda: detection.fasterrcnn_resnet50_fpn(**_make_size_arguments(320), **UNTRAINED), 320),
}


class SingleImageDetector(nn.Module):
    """Wraps a detector to take one image and return its boxes, scores and labels."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, image: torch.Tensor) -> tuple[torch.Tensor, ...]:
        (detections,) = self.detector([image])
        return detections["boxes"], detections["scores"], detections["labels"]


def _normalize_layer(layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
    """Rescale the weights of `layer` so that `output` has unit standard deviation. This is a forward hook."""
    deviation = output.std().clamp(min=1e-20)
    layer.weight /= deviation
    return output / deviation


def calibrate_model(model: SingleImageDetector, image: torch.Tensor) -> None:
    """Rescale the layers of `model` on `image`, and set its score threshold just above the scores of a gray image.

    Without this, the activations of randomly initialized layers vanish or explode.
    """
    layers = [module for module in model.modules() if isinstance(module, nn.Conv2d | nn.Linear)]
    for layer in layers:
        if layer.bias is not None:
            layer.bias.zero_()
    hooks = [layer.register_forward_hook(_normalize_layer) for layer in layers]
    model(image)
    for hook in hooks:
        hook.remove()
    scorer = getattr(model.detector, "roi_heads", model.detector)
    scorer.score_thresh, scorer.detections_per_img = 0.0, 300
    gray_scores = model(torch.full_like(image, 0.5))[1]
    scorer.score_thresh = 1.1 * float(gray_scores.max())


def export_detector(name: str, build_detector: Callable[[], nn.Module], image_size: int, directory: Path) -> None:
    """Export the result of `build_detector`, for square images of `image_size`, to `name`.onnx in `directory`."""
    torch.manual_seed(0)
    model, image = SingleImageDetector(build_detector()).eval(), torch.rand(3, image_size, image_size)
    with torch.no_grad():
        calibrate_model(model, image)
    names = {"input_names": ["image"], "output_names": ["boxes", "scores", "labels"]}
    dynamic_axes = {output: {0: "detections"} for output in names["output_names"]}
    torch.onnx.export(
        model, (image,), directory / f"{name}.onnx", opset_version=17, dynamo=False, dynamic_axes=dynamic_axes, **names
    )


def main() -> None:
    """Export the detectors to the directory named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--full", action="store_true", help="use torchvision's default backbones, classes and limits")
    arguments = parser.parse_args()
    arguments.directory.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name, (build_detector, image_size) in (FULL_DETECTORS if arguments.full else SMALL_DETECTORS).items():
        export_detector(name, build_detector, image_size, arguments.directory)


if __name__ == "__main__":
    main()

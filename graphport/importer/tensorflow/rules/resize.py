"""Resizing and its gradients. All but the nearest neighbor work in single precision, whatever they are given."""

from graphport.errors import Unsupported
from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor
from graphport.maths import filters, resize
from graphport.maths.axes import ranked, single
from graphport.maths.resize import Alignment

_FILTERS = {
    "lanczos1": filters.lanczos(1),
    "lanczos3": filters.lanczos(3),
    "lanczos5": filters.lanczos(5),
    "gaussian": filters.GAUSSIAN,
    "box": filters.BOX,
    "triangle": filters.TRIANGLE,
    "keyscubic": filters.KEYS_CUBIC,
    "mitchellcubic": filters.MITCHELL_CUBIC,
}


@tf_rule("ResizeBilinear")
def bilinear(x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    return resize.bilinear(single(ranked(x, 4)), size, Alignment.of(align_corners, half_pixel_centers))


@tf_rule("ResizeNearestNeighbor")
def nearest(x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    return resize.nearest(ranked(x, 4), size, Alignment.of(align_corners, half_pixel_centers))


@tf_rule("ResizeBicubic")
def bicubic(x: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    return resize.resample(single(ranked(x, 4)), size, resize.cubic, Alignment.of(align_corners, half_pixel_centers))


@tf_rule("ResizeArea")
def area(x: Tensor, size: Tensor, *, align_corners: bool) -> Tensor:
    return resize.area(single(ranked(x, 4)), size, Alignment.of(align_corners))


@tf_rule("ResizeBilinearGrad", "ResizeBicubicGrad")
def resize_grad(g: Tensor, x: Tensor, *, align_corners: bool, half_pixel_centers: bool, op_name: str) -> Tensor:
    method = resize.cubic if op_name == "ResizeBicubicGrad" else resize.linear
    alignment = Alignment.of(align_corners, half_pixel_centers)
    return resize.resample_gradient(ranked(g, 4), x.dims(1, 3), method, alignment).astype(x.dtype)


@tf_rule("ResizeNearestNeighborGrad")
def nearest_grad(g: Tensor, size: Tensor, *, align_corners: bool, half_pixel_centers: bool) -> Tensor:
    return resize.nearest_gradient(ranked(g, 4), size, Alignment.of(align_corners, half_pixel_centers))


@tf_rule("ScaleAndTranslate")
def scale_and_translate(
    x: Tensor, size: Tensor, scale: Tensor, shift: Tensor, *, kernel_type: str, antialias: bool
) -> Tensor:
    method = resize.filtered(_filter(kernel_type), antialias, scale, shift)
    return resize.resample(single(ranked(x, 4)), size, method)


@tf_rule("ScaleAndTranslateGrad")
def scale_and_translate_grad(
    g: Tensor, x: Tensor, scale: Tensor, shift: Tensor, *, kernel_type: str, antialias: bool
) -> Tensor:
    method = resize.filtered(_filter(kernel_type), antialias, scale, shift)
    return resize.resample_gradient(ranked(g, 4), x.dims(1, 3), method)


def _filter(kernel_type: str) -> filters.Filter:
    if kernel_type.lower() not in _FILTERS:
        raise Unsupported(f"its kernel_type is {kernel_type!r}, not one of {', '.join(_FILTERS)}")
    return _FILTERS[kernel_type.lower()]

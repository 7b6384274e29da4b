"""Color spaces, and adjustments, which work in single precision."""

from graphport.importer.tensorflow.registry import tf_rule
from graphport.ir import Tensor
from graphport.maths import color
from graphport.maths.axes import single

_ADJUSTMENTS = {
    "AdjustContrastv2": color.adjust_contrast,
    "AdjustHue": color.adjust_hue,
    "AdjustSaturation": color.adjust_saturation,
}

tf_rule("RGBToHSV")(color.rgb_to_hsv)
tf_rule("HSVToRGB")(color.hsv_to_rgb)


@tf_rule(*_ADJUSTMENTS)
def adjust(images: Tensor, amount: Tensor, *, op_name: str) -> Tensor:
    return _ADJUSTMENTS[op_name](single(images), amount).astype(images.dtype)

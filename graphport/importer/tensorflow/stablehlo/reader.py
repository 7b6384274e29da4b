"""Reads StableHLO's bytecode with jaxlib, which brings every earlier version up to its own."""

from __future__ import annotations

import re
import subprocess
import sys
from collections.abc import Iterable

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import sdy, stablehlo

from graphport.errors import InvalidModel
from graphport.importer.tensorflow.stablehlo import dimensions
from graphport.importer.tensorflow.stablehlo.program import Block, Module, Operation, TensorType
from graphport.ir import Array

_DTYPES = {
    "i1": np.dtype(bool),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "complex<f32>": np.dtype(np.complex64),
    "complex<f64>": np.dtype(np.complex128),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_DIMENSION_NUMBERS = {
    stablehlo.ConvDimensionNumbers: dimensions.convolution_axes,
    stablehlo.DotDimensionNumbers: dimensions.contraction,
    stablehlo.GatherDimensionNumbers: dimensions.gathered_slices,
    stablehlo.ScatterDimensionNumbers: dimensions.scattered_slices,
}
_ENUM = re.compile(r"#stablehlo<\w+ (\w+)>")
_NUMBER = re.compile(r"0x[0-9A-F]+|[-+0-9.eE]+")

_REHEARSAL = """
import sys
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo
with ir.Context() as context:
    stablehlo.register_dialect(context)
    sdy.register_dialect(context)
    stablehlo.deserialize_portable_artifact(context, sys.stdin.buffer.read())
"""


def read_module(bytecode: bytes) -> Module:
    # jaxlib's parser crashes on some damaged input, so another process tries it first. Python's own errors exit with 1.
    rehearsal = subprocess.run([sys.executable, "-P", "-c", _REHEARSAL], input=bytecode, capture_output=True)
    if rehearsal.returncode not in (0, 1):
        raise InvalidModel("its module is damaged")
    complaints: list[str] = []

    def note(diagnostic: mlir.Diagnostic) -> bool:
        complaints.append(diagnostic.message)
        return True  # handled, so that it is not printed

    with mlir.Context() as context, context.attach_diagnostic_handler(note):
        stablehlo.register_dialect(context)
        sdy.register_dialect(context)
        try:
            module = stablehlo.deserialize_portable_artifact(context, bytecode)
        except ValueError:
            raise InvalidModel(
                f"its module is damaged, or newer than this jaxlib's StableHLO {stablehlo.get_current_version()} "
                f"({complaints[0] if complaints else 'it cannot be read'})"
            ) from None
        try:
            return _Reader().module(module)
        except RuntimeError as error:  # such as a name that is not UTF-8
            raise InvalidModel(f"its module is damaged ({error})") from None


class _Reader:
    def __init__(self) -> None:
        self._numbers: dict[mlir.Value, int] = {}
        self._size = 0

    def module(self, module: mlir.Module) -> Module:
        functions = {}
        for view in module.body.operations:
            operation = view.operation
            if operation.name == "func.func" and len(operation.regions[0].blocks) == 1:
                functions[operation.attributes["sym_name"].value] = self._block(operation.regions[0].blocks[0])
        return Module(functions, self._size)

    def _block(self, block: mlir.Block) -> Block:
        arguments = self._number(block.arguments)
        *operations, terminator = (self._operation(view.operation) for view in block.operations)
        return Block(arguments, [_type(value.type) for value in block.arguments], operations, terminator.operands)

    def _operation(self, operation: mlir.Operation) -> Operation:
        self._size += 1
        return Operation(
            name=operation.name.removeprefix("stablehlo."),
            operands=self._number(operation.operands),
            results=self._number(operation.results),
            types=[_type(value.type) for value in operation.results],
            attributes=_attributes(operation),
            regions=[self._block(region.blocks[0]) for region in operation.regions],
        )

    def _number(self, values: Iterable[mlir.Value]) -> list[int]:
        return [self._numbers.setdefault(value, len(self._numbers)) for value in values]


def _type(kind: mlir.Type) -> TensorType | str:
    if not isinstance(kind, mlir.RankedTensorType) or str(kind.element_type) not in _DTYPES:
        return str(kind)
    return TensorType(_DTYPES[str(kind.element_type)], tuple(size if size >= 0 else None for size in kind.shape))


def _attributes(operation: mlir.Operation) -> dict[str, object]:
    kind = _type(operation.result.type) if operation.name == "stablehlo.constant" else None
    if isinstance(kind, TensorType) and kind.dtype.kind in "cV":  # the bindings cannot hand these over
        printed = _printed_elements(operation.get_asm(use_local_scope=True), kind.dtype)
        return {"value": _shaped(printed, operation.result.type.shape)}
    return {name: _attribute(operation.attributes[name]) for name in operation.attributes}


def _attribute(attribute: mlir.Attribute) -> object:
    """A Python value; or text, for a kind that no rule reads."""
    if isinstance(attribute, mlir.StringAttr):
        return attribute.value_bytes.decode(errors="replace")
    if isinstance(attribute, mlir.BoolAttr | mlir.IntegerAttr | mlir.FloatAttr | mlir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, mlir.DenseI64ArrayAttr | mlir.DenseBoolArrayAttr):
        return list(attribute)
    if isinstance(attribute, mlir.ArrayAttr):
        return [_attribute(item) for item in attribute]
    if isinstance(attribute, mlir.DictAttr):
        return {item.name: _attribute(item.attr) for item in attribute}
    if isinstance(attribute, mlir.DenseElementsAttr):
        return _elements(attribute)
    for kind, convert in _DIMENSION_NUMBERS.items():
        if kind.isinstance(attribute):
            return convert(kind(attribute))
    enum = _ENUM.fullmatch(str(attribute))
    return enum[1] if enum else str(attribute)


def _elements(attribute: mlir.DenseElementsAttr) -> Array | None:
    if isinstance(_type(attribute.type), str):
        return None
    shape = attribute.type.shape
    if attribute.is_splat:
        scalar_type = mlir.RankedTensorType.get([], attribute.type.element_type, loc=mlir.Location.unknown())
        attribute = mlir.DenseElementsAttr.get_splat(scalar_type, attribute.get_splat_value())
    return _shaped(np.array(attribute), shape)


def _shaped(elements: Array, shape: list[int]) -> Array:
    """One value that is repeated takes no memory."""
    if elements.size == 1:
        return np.broadcast_to(elements.reshape(()), shape)
    return elements.reshape(shape)


def _printed_elements(text: str, dtype: np.dtype) -> Array:
    """MLIR prints many elements as one string of hexadecimal bytes, and a single one that is not finite as its bits."""
    contents = text.partition("dense<")[2].partition("> :")[0]
    if contents.startswith('"0x'):
        return np.frombuffer(bytes.fromhex(contents[3:-1]), dtype)
    part = ml_dtypes.finfo(dtype).dtype
    numbers = [
        np.array(int(word, 16), f"u{part.itemsize}").view(part) if word.startswith("0x") else float(word)
        for word in _NUMBER.findall(contents)
    ]
    return np.array(numbers, part).view(dtype)

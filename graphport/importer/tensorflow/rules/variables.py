"""Resource and reference variables, and restoring them from a checkpoint."""

from collections.abc import Sequence

import numpy as np

from graphport.errors import Unsupported
from graphport.importer.tensorflow.driver import Importer
from graphport.importer.tensorflow.registry import Static, tf_rule
from graphport.importer.tensorflow.rules.indexing import COMBINATIONS, scatter_with_policy
from graphport.importer.tensorflow.values import Failed, Reference, Value
from graphport.importer.tensorflow.variables import Saved, Variable
from graphport.ir import Tensor, constant
from graphport.maths.checks import non_negative
from graphport.maths.indexing import scatter_rows
from graphport.schemas.tensorflow.tensors import Shape

_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # the shared name that asks for a variable of its own
_FREEZE = "a GraphDef holds none. Freeze the graph, or give its SavedModel or its checkpoint's .meta file"


@tf_rule("VarHandleOp", "Variable", "VariableV2")
def variable(*, dtype: np.dtype, shape: Shape, shared_name: str, op_name: str, importer: Importer) -> Value:
    name = importer.node.name

    def make() -> Variable:
        made = Variable(importer.store, name, dtype, shape)
        advice = "nothing restores or initializes it" if importer.source.meta.HasField("graph_def") else _FREEZE
        importer.store.contents.maps[-1][made] = Failed(Unsupported(f"the variable {name!r} has no value: {advice}"))
        if importer.source.restores_by_name:
            importer.store.contents.maps[-1][made] = Saved(importer, name, "", dtype, made)
        return made

    found = importer.once((Variable, name if shared_name in ("", _ANONYMOUS) else shared_name), make)
    return found if op_name == "VarHandleOp" else Reference(found)


@tf_rule("RestoreV2")
def restore(
    prefix: Value,
    keys: Static[list[str]],
    parts: Static[list[str]],
    *,
    dtypes: Sequence[np.dtype],
    importer: Importer,
) -> list[Saved]:
    return [Saved(importer, *entry) for entry in zip(keys, parts, dtypes, strict=True)]


@tf_rule("ReadVariableOp")
def read(variable: Variable) -> Tensor:
    return variable.get()


@tf_rule("VariableShape")
def variable_shape(variable: Variable, *, out_type: np.dtype) -> Tensor:
    return read(variable).dims().astype(out_type)


@tf_rule("VarIsInitializedOp", "IsVariableInitialized")
def is_initialized(variable: Variable) -> Tensor:
    return constant(not isinstance(variable.store.contents[variable], Failed))


@tf_rule("AssignVariableOp", "Assign")
def assign(variable: Variable, value: Saved | Tensor) -> Reference:
    variable.set(value)
    return Reference(variable)


@tf_rule("AssignAddVariableOp", "AssignAdd", "AssignSubVariableOp", "AssignSub")
def assign_sum(variable: Variable, value: Tensor, *, op_name: str) -> Reference:
    return assign(variable, variable.get() + value if "Add" in op_name else variable.get() - value)


@tf_rule("ResourceGather")
def gather(variable: Variable, indices: Tensor, *, batch_dims: int, importer: Importer) -> Tensor:
    axis = batch_dims + indices.rank if batch_dims < 0 else batch_dims
    return importer.apply("GatherV2", variable.get(), indices, constant(axis, np.int32), batch_dims=batch_dims)


@tf_rule("ResourceGatherNd")
def gather_nd(variable: Variable, indices: Tensor, *, importer: Importer) -> Tensor:
    return importer.apply("GatherNd", variable.get(), indices)


@tf_rule("ResourceStridedSliceAssign", "StridedSliceAssign")
def assign_slice(variable: Variable, *operands: Tensor, importer: Importer, **masks: int) -> Reference:
    return assign(variable, importer.apply("TensorStridedSliceUpdate", variable.get(), *operands, **masks))


@tf_rule(*(f"Scatter{how}" for how in COMBINATIONS), *(f"ResourceScatter{how}" for how in COMBINATIONS))
def scatter(variable: Variable, rows: Tensor, updates: Tensor, *, op_name: str) -> Reference:
    how = COMBINATIONS[op_name.partition("Scatter")[2]]
    return assign(variable, scatter_rows(variable.get(), non_negative(rows, "indices"), updates, how))


@tf_rule(*(f"ScatterNd{how}" for how in COMBINATIONS if how != "Mul"))
@tf_rule(*(f"ResourceScatterNd{how}" for how in COMBINATIONS if how != "Mul"))
def scatter_nd(
    variable: Variable, indices: Tensor, updates: Tensor, *, op_name: str, bad_indices_policy: str
) -> Reference:
    how = COMBINATIONS[op_name.partition("ScatterNd")[2]]
    return assign(variable, scatter_with_policy(variable.get(), indices, updates, how, bad_indices_policy))

"""The table of rules, and what a rule may ask for besides its layer's settings, which keep their names in the JSON.

`weights` holds the layer's parameters by Deeplearning4j's keys. `layout` stands for all the keys that tell where the
channels are. Activations arrive as functions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from graphport.importer.dataflow import DataflowDriver
from graphport.importer.dl4j.parameters import Parameter
from graphport.importer.driver import Value, expect
from graphport.importer.program import Node
from graphport.ir import Tensor
from graphport.ir.rules import Rule, RuleTable, op_set

Weights: TypeAlias = Mapping[str, Tensor]

_TRAINING = op_set(
    "adamMeanDecay adamVarDecay biasInit biasL1 biasL2 biasLearningRate biasUpdater constraints customLossFunction "
    "dist distRecurrent dropOut epsilon forgetGateBiasInit gainInit gradientNormalization* idropout iupdater l1 l1Bias "
    "l2 l2Bias learningRate learningRateSchedule legacyBatchScaledL2 lossFn lossFunction momentum momentumSchedule "
    "preTrainIterations pretrain regularization* rho rmsDecay updater visibleBiasInit weightInit* weightNoise"
)
_BOOKKEEPING = op_set("cudnn* defaultValueOverrid* helperAllowFallback layerName timeDistributedFormat")
_INHERITED = op_set("activationFn hasBias nin nout")  # by many layers that make no use of them

RULES = RuleTable(ignores=_TRAINING | _BOOKKEEPING | _INHERITED)


@dataclass(eq=False)
class Layer(Node):
    """Its keyword input `weights` has a tensor for each of the parameters."""

    parameters: Sequence[Parameter] = ()


class DL4JDriver(DataflowDriver):
    format = "dl4j"
    rules = RULES
    advice = (
        "They are defined by Java code or by SameDiff, which the file does not hold. --outputs can stop before them."
    )

    def apply(self, node: Node, rule: Rule, inputs: list[Value], keywords: dict[str, object]) -> list[Value]:
        if isinstance(node, Layer) and "weights" in keywords:
            keys = [parameter.key for parameter in node.parameters]
            keywords["weights"] = dict(zip(keys, expect(keywords["weights"], list)))
        return self.invoke(rule, inputs, keywords)

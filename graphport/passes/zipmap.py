"""ZipMap ends most classifiers from scikit-learn. It gives a list of dicts, which only ONNX has."""

from __future__ import annotations

import logging
import textwrap

import onnx_ir as ir

from graphport.ir import Graph


def unzip_maps(graph: Graph) -> None:
    """Give the matrix of scores in place of each ZipMap that is an output, and say what its columns are."""
    for output in graph.model.graph.outputs:
        node = output.producer()
        if node is None or (node.domain, node.op_type) != ("ai.onnx.ml", "ZipMap") or output.uses():
            continue
        labels = [str(label) for attribute in node.attributes.values() for label in attribute.value]
        listed = textwrap.shorten(", ".join(labels), 200, placeholder=" ...")
        logging.getLogger("graphport").info(
            "The output %s is a matrix, with a column for each of %s", output.name, listed
        )
        node.domain = ""
        node.op_type = "Identity"
        node.attributes.clear()
        output.type = ir.TensorType(ir.DataType.FLOAT)
        output.shape = node.inputs[0].shape if node.inputs[0] else None

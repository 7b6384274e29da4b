"""Writes zips as Deeplearning4j's ModelSerializer does."""

import json
import struct
import zipfile

import numpy as np

CONF = "org.deeplearning4j.nn.conf"
KINDS = {"f2": "HALF", "f4": "FLOAT", "f8": "DOUBLE", "i8": "LONG"}


def activation(name, **settings):
    return {"@class": f"org.nd4j.linalg.activations.impl.Activation{name}", **settings}


def layer(kind, act=None, **settings):
    """`kind` may begin with a package, as in "recurrent.SimpleRnn"."""
    if act is not None:
        settings["activationFn"] = activation(act) if isinstance(act, str) else act
    return {"@class": f"{CONF}.layers.{kind}", **settings}


def dense(nin, nout, act="Identity", **settings):
    return layer("DenseLayer", act, nin=nin, nout=nout, **settings)


def vertex(kind, **settings):
    return {"@class": f"{CONF}.graph.{kind}", **settings}


def preprocessor(kind, **settings):
    return {"@class": f"{CONF}.preprocessor.{kind}PreProcessor", **settings}


def sequence(*layers, preprocessors=None, **settings):
    confs = [{"layer": each} for each in layers]
    return {"confs": confs, "inputPreProcessors": preprocessors or {}, "dataType": "FLOAT", **settings}


def graph(inputs, outputs, **vertices):
    """Each vertex is given as (layer or vertex, *its inputs)."""

    def as_vertex(described):
        return vertex("LayerVertex", layerConf={"layer": described}) if ".layers." in described["@class"] else described

    return {
        "networkInputs": inputs,
        "networkOutputs": outputs,
        "vertices": {name: as_vertex(described) for name, (described, *_) in vertices.items()},
        "vertexInputs": {name: sources for name, (_, *sources) in vertices.items()},
    }


def text(words):
    return struct.pack(">H", len(words)) + words.encode()


def buffer(elements):
    header = text("MIXED_DATA_TYPES") + struct.pack(">q", elements.size) + text(KINDS[elements.dtype.str[1:]])
    return header + elements.astype(elements.dtype.newbyteorder(">")).tobytes()


def row(elements):
    elements = np.asarray(elements)
    return buffer(np.array([2, 1, elements.size, elements.size, 1, 0, 1, ord("c")])) + buffer(elements)


def normalizer(kind, *contents):
    return text("NORMALIZER") + struct.pack(">i", 1) + text(kind) + b"".join(contents)


def write(path, configuration, coefficients=(), dtype=np.float32, entries=None):
    """The coefficients are joined in C order, so a matrix in Fortran's is given transposed, as PyTorch holds it."""
    flat = np.concatenate([np.zeros(0), *(np.asarray(each).ravel() for each in coefficients)]).astype(dtype)
    contents = {"configuration.json": json.dumps(configuration), "coefficients.bin": row(flat), **(entries or {})}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return path

"""Small ONNX models from text, and stock onnxruntime to run them."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort


def model(text, opset=21, domains=(), **weights):
    """`text` is a graph in ONNX's syntax, then any functions."""
    imports = ", ".join([f'"" : {opset}', *(f'"{domain}" : 1' for domain in domains)])
    proto = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]>\n{text}")
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return proto


def perceptron(width=128, layers=3, seed=0):
    """x[batch, width] through named MatMul, Add and Tanh nodes to y."""
    rng, lines, weights, previous = np.random.default_rng(seed), [], {}, "x"
    for i in range(layers):
        weights[f"w{i}"] = rng.normal(0, width**-0.5, (width, width)).astype("f")
        weights[f"b{i}"] = rng.normal(0, 0.1, width).astype("f")
        result = "y" if i == layers - 1 else f"h{i}"
        lines += [f"[dense{i}] m{i} = MatMul({previous}, w{i})", f"[bias{i}] a{i} = Add(m{i}, b{i})"]
        lines.append(f"[tanh{i}] {result} = Tanh(a{i})")
        previous = result
    return model(f"g (float[batch, {width}] x) => (float[batch, {width}] y) {{ {' '.join(lines)} }}", **weights)


def saved(proto, path, **options):
    onnx.save(proto, path, format="protobuf", **options)
    return path


def stock(source, feeds):
    """The outputs by name, from onnxruntime alone. `source` is a ModelProto or a path."""
    if isinstance(source, onnx.ModelProto):
        source = source.SerializeToString()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # its errors are raised too
    session = ort.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feeds)))

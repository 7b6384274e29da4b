"""TensorFlow's file formats and op signatures, without TensorFlow.

- `messages`: TensorFlow's protobuf classes (`messages.GraphDef`, ...).
- `dtypes`, `tensors`, `attributes`: between those messages and Python or NumPy values.
- `opdefs`: the signature of every op that TensorFlow registers.
- `bundle`: checkpoints, whose index is a `table`.
"""

"""TensorFlow's file formats and op signatures, without TensorFlow.

- `messages`: TensorFlow's protobuf classes (`messages.GraphDef`, ...).
- `dtypes`, `tensors`, `attributes`: between those messages and Python or NumPy values.
- `opdefs`: the signature of every op that TensorFlow registers.
- `chunked`: messages past 2 GiB, in a `riegeli` file.
- `bundle`: checkpoints, whose index is a `table`.
"""

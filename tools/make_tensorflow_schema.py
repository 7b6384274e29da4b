"""Regenerate the two data files in graphport/schemas/tensorflow. Needs grpcio-tools and TensorFlow.

- tensorflow.desc: tensorflow.proto, compiled.
- opdefs.pb.zlib: the signatures of the installed TensorFlow's ops, cut down to the fields in tensorflow.proto.
"""

import subprocess
import sys
import zlib
from pathlib import Path

from tensorflow.python.client import pywrap_tf_session as c_api

from graphport.schemas.tensorflow import messages

FOLDER = Path(messages.__file__).parent


def compile_proto() -> None:
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--descriptor_set_out=tensorflow.desc"]
    subprocess.run([*command, "tensorflow.proto"], cwd=FOLDER, check=True)


def dump_opdefs() -> None:
    registered = messages.OpList.FromString(c_api.TF_GetBuffer(c_api.TF_GetAllOpList()))
    registered.DiscardUnknownFields()
    ops = sorted(registered.op, key=lambda op: op.name)
    data = messages.OpList(op=ops).SerializeToString(deterministic=True)
    (FOLDER / "opdefs.pb.zlib").write_bytes(zlib.compress(data, 9))
    print(f"{len(ops)} ops")


if __name__ == "__main__":
    compile_proto()
    dump_opdefs()

"""Runs a model over many files on a Dask cluster: `python cluster.py MODEL OUT_FOLDER INPUT.npz... [--scheduler URL]`.

It needs `dask[distributed]`. Without --scheduler, the cluster is this machine. On a real one, every worker must see the
folders.
"""

import argparse
from pathlib import Path

import numpy as np
from dask.distributed import Client

import graphport as gp


def run_file(source: Path, session: gp.Session, folder: Path) -> Path:
    np.savez(folder / source.name, **session.run(np.load(source)))
    return folder / source.name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("inputs", type=Path, nargs="+")
    parser.add_argument("--scheduler")
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)

    with Client(arguments.scheduler) if arguments.scheduler else Client(dashboard_address=None) as client:
        # Sent to each worker once, weights and all. The worker's threads share it, each running one file.
        session = client.scatter(gp.Session(gp.load(arguments.model), threads=1), broadcast=True)
        sources = [path.absolute() for path in arguments.inputs]
        for path in client.gather(client.map(run_file, sources, session=session, folder=arguments.folder.absolute())):
            print(path)

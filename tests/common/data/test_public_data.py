import concurrent.futures
import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest
import torchvision

from tests.common.data.loading import load


def test_mnist5k_has_a_fixed_stratified_split():
    data = load("mnist5k")
    assert (data.train.labels.bincount().tolist(), data.test.labels.bincount().tolist()) == (
        [400] * 10,
        [100] * 10,
    )
    assert (data.train.inputs.mean().item(), data.train.inputs.std().item()) == pytest.approx(
        (0, 1), abs=1e-4
    )


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A small MNIST on loopback, which is the only mirror that torchvision is told of."""
    (served := tmp_path / "mirror").mkdir()
    resources, requests = [], []
    for prefix in ("train", "t10k"):
        files = {
            "images-idx3": struct.pack(">4i", 2051, 20, 28, 28)
            + np.random.default_rng(0).bytes(20 * 784),
            "labels-idx1": struct.pack(">2i", 2049, 20) + bytes([0, 1] * 10),
        }
        for kind, content in files.items():
            (file := served / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(content))
            resources.append((file.name, hashlib.md5(file.read_bytes()).hexdigest()))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append((self.command, self.path))

    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            torchvision.datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"]
        )
        monkeypatch.setattr(torchvision.datasets.MNIST, "resources", resources)
        yield served, requests
        server.shutdown()


def test_parallel_jobs_download_once(tmp_path, mirror):
    with concurrent.futures.ThreadPoolExecutor(4) as jobs:
        loaded = list(jobs.map(lambda _: load("mnist", root=str(tmp_path / "cache")), range(4)))
    assert len({data.checksum for data in loaded}) == 1
    by_four_jobs = len(mirror[1])
    load("mnist", root=str(tmp_path / "other"))
    assert len(mirror[1]) == 2 * by_four_jobs > 0


def test_a_corrupt_download_says_where_to_put_the_files(cli, tmp_path, mirror):
    (mirror[0] / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(b"something else"))
    shown = cli("dl.main", "dataset=mnist", f"dataset.root={tmp_path / 'cache'}")
    assert shown.code == 2 and len(shown.err.splitlines()) == 1
    assert f"in {tmp_path / 'cache' / 'MNIST' / 'raw'}" in shown.err

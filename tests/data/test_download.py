import dataclasses
import hashlib
import io
import socket
import tarfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from PIL import Image
from scipy.io import savemat

from hcm_torch.config.data import DataSettings
from hcm_torch.data import caltech101, download, weizmann
from hcm_torch.data.registry import open_dataset
from hcm_torch.errors import HcmError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        if self.server.content is None or self.path == "/missing":
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.content)

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def disabled_proxy(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.content = None
        http_server.request_count = 0
        http_server.url = f"http://127.0.0.1:{http_server.server_port}/set"
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def make_tar(files, mode="w:gz"):
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode=mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return stream.getvalue()


def make_zip(files):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return stream.getvalue()


def make_jpeg():
    Image.new("L", (8, 6), 255).save(stream := io.BytesIO(), "JPEG")
    return stream.getvalue()


def make_horse_files(count=328, directories=("rgb", "figure_ground", "gray")):
    content = make_jpeg()
    numbers = range(1, count + 1)
    return {f"weizmann_horse_db/{name}/horse{number:03d}.jpg": content for name in directories for number in numbers}


@pytest.fixture(autouse=True)
def synthetic_digest(monkeypatch):
    """Make the digest of `make_horse_files()` the expected one."""
    files = sorted(make_horse_files(directories=("rgb", "figure_ground")).items())
    lines = [f"{hashlib.sha256(content).hexdigest()}  {name.partition('/')[2]}\n" for name, content in files]
    monkeypatch.setattr(weizmann, "ORIGINAL_DIGEST", hashlib.sha256("".join(lines).encode()).hexdigest())


def make_caltech_archive():
    savemat(annotation := io.BytesIO(), {"box_coord": [[1, 6, 1, 8]], "obj_contour": [[0, 4, 4], [0, 0, 4]]})
    images = {f"101_ObjectCategories/butterfly/image_{n:04d}.jpg": make_jpeg() for n in range(1, 15)}
    annotations = {f"Annotations/butterfly/annotation_{n:04d}.mat": annotation.getvalue() for n in range(1, 15)}
    return make_zip(
        {
            "caltech-101/101_ObjectCategories.tar.gz": make_tar(images),
            "caltech-101/Annotations.tar": make_tar(annotations, "w"),
            "__MACOSX/caltech-101/._Annotations.tar": b"resource fork",
        }
    )


def download_dataset(root, url, name="weizmann"):
    return open_dataset(DataSettings(name=name, root=str(root), url=url), "test")


def test_parallel_jobs_download_once(server, tmp_path):
    server.content = make_tar(make_horse_files())
    assert len(download_dataset(tmp_path / "alone", server.url).samples) == 316
    single_request_count = server.request_count
    server.request_count = 0
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(lambda _: download_dataset(tmp_path / "shared", server.url), range(3)))
    assert [len(dataset.samples) for dataset in datasets] == [316] * 3 and server.request_count == single_request_count
    assert datasets[0].samples[0].load_ground_truth().all() and socket.getdefaulttimeout() is None


def test_only_the_datasets_files_are_extracted(server, tmp_path):
    server.content = make_tar(make_horse_files() | {"../../stray.txt": b"", "README": b""})
    (root := tmp_path / "empty").mkdir()
    download_dataset(root, server.url)
    assert sorted(path.name for path in root.iterdir()) == ["figure_ground", "rgb"]
    assert not list(tmp_path.rglob("stray.txt"))


def test_caltech_is_extracted_from_nested_archives(server, tmp_path):
    server.content = make_caltech_archive()
    assert [
        sample.load_ground_truth().max()
        for sample in download_dataset(tmp_path / "set", server.url, "caltech101").samples
    ] == [
        1,
        1,
    ]


def test_a_published_checksum_is_checked(server, tmp_path, monkeypatch):
    server.content = make_caltech_archive()
    monkeypatch.setattr(caltech101, "_SPEC", dataclasses.replace(caltech101._SPEC, archive_md5={server.url: "0" * 32}))
    with pytest.raises(HcmError, match="corrupted"):
        download_dataset(tmp_path / "set", server.url, "caltech101")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda: None, "404"),
        (lambda: b"<html>Sign in</html>", "not a tar or zip"),
        (lambda: make_tar(make_horse_files())[:5000], "ended"),
        (lambda: make_zip({"cat.jpg": make_jpeg()}), "does not contain"),
        (lambda: make_tar(make_horse_files(20)), "20 images"),
        (lambda: make_tar(make_horse_files() | {"weizmann_horse_db/rgb/horse200.jpg": make_jpeg() + b"0"}), "digest"),
        (lambda: make_tar(make_horse_files(327, ("horse", "mask")) | {"horse/horse200.jpg": b"?"}), "horse200"),
    ],
)
def test_a_failure_leaves_nothing_and_says_what_to_do(server, tmp_path, content, reason):
    server.content = content()
    with pytest.raises(HcmError, match=f"{reason}.*Get it from https.*{tmp_path / 'set'} contains"):
        download_dataset(tmp_path / "set", server.url)
    assert [path for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


def test_a_silent_server_times_out(tmp_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(HcmError, match="timed out"):
        download_dataset(tmp_path / "set", f"http://127.0.0.1:{silent.getsockname()[1]}/set")


def test_nothing_is_downloaded_over_other_files_or_without_a_url(server, tmp_path):
    (tmp_path / "notes.txt").touch()
    for root, url in ((tmp_path, server.url), (tmp_path / "set", None)):
        with pytest.raises(HcmError, match=r"is not in .*Get it from"):
            download_dataset(root, url)
    assert server.request_count == 0


def test_the_mirror_is_tried_when_the_first_url_fails(server, tmp_path, monkeypatch):
    first_url = server.url.replace("/set", "/missing")
    monkeypatch.setattr(weizmann, "_SPEC", dataclasses.replace(weizmann._SPEC, mirrors={first_url: (server.url,)}))
    with pytest.raises(HcmError, match=f"from {first_url}: .*404.*; or from {server.url}: .*404"):
        download_dataset(tmp_path / "set", first_url)
    repository_files = {f"repository-2653401/{name}": content for name, content in make_horse_files().items()}
    server.content = make_tar(repository_files | {"repository-2653401/main.py": b""})
    assert len(download_dataset(tmp_path / "set", first_url).samples) == 316


def test_the_configured_url_has_a_mirror():
    config = (Path(__file__).parents[2] / "conf/data/weizmann.yaml").read_text()
    assert weizmann._SPEC.mirrors[config.partition("url:")[2].split()[0]] == (weizmann.MIRROR_URL,)

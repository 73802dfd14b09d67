import functools
import hashlib
import http.server
import socket
import tarfile
import threading
import zipfile

import pytest

from compjax import InputError
from compjax.tasks.public.files import PublicFile

CONTENT = b"IN: walk OUT: I_WALK\n"


def sha256(content):
    return hashlib.sha256(content).hexdigest()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.delenv("COMPJAX_DATA", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def url(tmp_path):
    """Serves the test's folder on loopback."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_is_checked_and_kept(url, tmp_path):
    (tmp_path / "a.txt").write_bytes(CONTENT[:-3])
    file = PublicFile("set/a.txt", f"{url}/a.txt", sha256(CONTENT))
    with pytest.raises(InputError, match=r"set/a\.txt could not be downloaded \(its checksum"):
        file.locate()
    assert not list((tmp_path / "cache").rglob("a.txt"))
    (tmp_path / "a.txt").write_bytes(CONTENT)
    assert file.locate().read_bytes() == CONTENT
    (tmp_path / "a.txt").unlink()
    assert file.locate().read_bytes() == CONTENT


def test_a_file_is_taken_out_of_a_checked_archive(url, tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.writestr("release/a.txt", CONTENT)
    checksum = sha256((tmp_path / "all.zip").read_bytes())
    file = PublicFile("set/a.txt", f"{url}/all.zip", None, ("release/a.txt", checksum))
    assert file.locate().read_bytes() == file.locate().read_bytes() == CONTENT
    with pytest.raises(InputError, match=r"set/b\.txt.* has no release/b\.txt"):
        PublicFile("set/b.txt", f"{url}/all.zip", None, ("release/b.txt", checksum)).locate()


def test_a_file_is_taken_out_of_a_tar_archive(url, tmp_path):
    (tmp_path / "a.txt").write_bytes(CONTENT)
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a.txt", "release/a.txt")
    known = "md5:" + hashlib.md5((tmp_path / "all.tar.gz").read_bytes()).hexdigest()
    file = PublicFile("set/a.txt", f"{url}/all.tar.gz", None, ("release/a.txt", known))
    assert file.locate().read_bytes() == CONTENT


def test_offline_it_says_which_file_to_put_where():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}/a.txt"
        with pytest.raises(InputError, match=f"{url} at FOLDER/set/a.txt.*COMPJAX_DATA=FOLDER"):
            PublicFile("set/a.txt", url, sha256(CONTENT)).locate()


def test_a_local_folder_is_checked_and_an_own_one_is_not(url, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_bytes(CONTENT)
    file, path = PublicFile("set/a.txt", f"{url}/a.txt", sha256(CONTENT)), tmp_path / "set/a.txt"
    monkeypatch.setenv("COMPJAX_DATA", str(tmp_path))
    with pytest.raises(InputError, match=f"Put a copy of {url}/a.txt at {path}"):
        file.locate()
    path.parent.mkdir()
    path.write_bytes(CONTENT[:5])
    with pytest.raises(InputError, match=f"{path} has the wrong checksum.*task.data"):
        file.locate()
    assert file.locate(str(path.parent)) == path
    path.write_bytes(CONTENT)
    assert file.locate() == path

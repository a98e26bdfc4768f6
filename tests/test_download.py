"""Dataset downloads, from an HTTP server that each test runs on the loopback interface."""

import hashlib
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from samples import INI, write_layout

from amgcn.data import catalog

DOWNLOAD_OPTIONS = "--config", "download.ini"


@pytest.fixture
def error_statuses(monkeypatch):
    """A queue of the HTTP error statuses with which the server responds to its next requests."""
    monkeypatch.setattr(catalog, "RETRY_DELAYS", (0, 0, 0))
    return []


@pytest.fixture
def served_archive(tmp_path, monkeypatch, error_statuses):
    """Serve a mock acm.zip, and write download.ini, whose paths are like the authors'."""
    server_root = tmp_path / "served"
    write_layout(server_root / "acm")
    archive = Path(shutil.make_archive(server_root / "acm", "zip", server_root, "acm"))
    entry = catalog.CatalogEntry("ACM", hashlib.sha256(archive.read_bytes()).hexdigest())
    monkeypatch.setitem(catalog.DATASETS, "acm", entry)
    monkeypatch.setattr(catalog, "list_data_directories", lambda _: [tmp_path / "cache/downloads"])
    (tmp_path / "download.ini").write_text(INI.replace("_path = ", "_path = ../data/acm/"))

    class Handler(SimpleHTTPRequestHandler):
        def do_GET(self):
            if error_statuses:
                self.send_error(error_statuses.pop(0))
            else:
                super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=server_root)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setenv("AMGCN_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("AMGCN_DATA_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield archive
        server.shutdown()


def test_download_is_cached(served_archive, cli):
    expected = cli("--config", "served/acm/g.ini", "--json").history
    assert cli(*DOWNLOAD_OPTIONS, "--json").history == expected
    served_archive.unlink()
    assert cli(*DOWNLOAD_OPTIONS, "--json").history == expected


def test_download_with_incorrect_checksum_is_discarded(served_archive, cli):
    served_archive.write_bytes(b"something else")
    assert "checksum" in cli(*DOWNLOAD_OPTIONS).error
    assert not list(Path("cache/downloads").iterdir())


def test_download_error_has_manual_instructions(served_archive, cli):
    served_archive.unlink()
    message = cli(*DOWNLOAD_OPTIONS).error
    for expected in "acm.zip", "http://127.0.0.1", "put it in", "python main.py":
        assert expected in message


def test_transient_status_is_retried(served_archive, error_statuses):
    error_statuses += [503, 429, 502]
    assert catalog.download_dataset("acm", None).read_bytes() == served_archive.read_bytes()


@pytest.mark.parametrize(("status", "request_count"), [(503, 4), (404, 1)])
def test_download_error_reports_status(status, request_count, served_archive, error_statuses, cli):
    error_statuses += [status] * 10
    assert f"HTTP {status}" in cli(*DOWNLOAD_OPTIONS).error
    assert len(error_statuses) == 10 - request_count


@pytest.mark.parametrize("blocked_path", ["cache", "cache/downloads"])
def test_download_succeeds_without_writable_cache(blocked_path, served_archive, cli):
    Path(blocked_path).parent.mkdir(exist_ok=True)
    Path(blocked_path).touch()
    assert cli(*DOWNLOAD_OPTIONS).status == 0


def test_git_blob_id_is_accepted_as_checksum(tmp_path, monkeypatch):
    entry = catalog.CatalogEntry("CoraFull", "git:ce013625030ba8dba906f756967f9e9ca394464a")
    monkeypatch.setitem(catalog.DATASETS, "coraml", entry)
    archive = tmp_path / "coraml.zip"
    archive.write_bytes(b"hello\n")
    assert catalog.has_expected_checksum("coraml", archive)

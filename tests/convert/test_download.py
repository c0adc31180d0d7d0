"""Downloads, from a server of our own on the loopback interface."""

import http.server
import threading

import pytest

from offline_replay import DatasetError, import_atari_head
from offline_replay.convert.download import download
from tests.atari_head_trials import labels, numbered_images, trial, write_zip


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        server.requests.append((self.path, self.headers["Range"]))
        if server.status != 200:
            self.send_error(server.status)
            return
        version = f'"{hash(server.body)}"'
        resumes = server.ranges and self.headers["Range"] and self.headers["If-Range"] == version
        start = int(self.headers["Range"][6:-1]) if resumes else 0
        size = len(server.body)
        self.send_response(206 if resumes else 200)
        self.send_header("Content-Type", server.content_type)
        self.send_header("Content-Length", str(size - start))
        self.send_header("ETag", version)
        if resumes:
            self.send_header("Content-Range", f"bytes {start}-{size - 1}/{size}")
        self.end_headers()
        self.wfile.write(server.body[start:][: server.drops.pop(0) if server.drops else None])

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OFFLINE_REPLAY_CACHE", str(tmp_path / "cache"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.content_type = bytes(range(250)) * 4, "application/zip"
        server.status, server.ranges, server.drops, server.requests = 200, True, [], []
        server.url = f"http://127.0.0.1:{server.server_port}/files"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_game_is_downloaded_once_and_imported(server, tmp_path):
    files = trial(labels([0] * 8), numbered_images(8), folder="ms_pacman")
    server.body = write_zip(tmp_path / "source.zip", files).read_bytes()
    for out in ("first", "second"):
        assert import_atari_head("MsPacman", tmp_path / out, url=server.url).steps == 2
    assert server.requests == [("/files/ms_pacman.zip", None)]


def test_dropped_connections_are_resumed(server):
    server.drops = [100] * 4
    assert download(server.url).read_bytes() == server.body
    assert [span for _, span in server.requests[1:]] == [f"bytes={n}00-" for n in (1, 2, 3, 4)]


@pytest.mark.parametrize("meanwhile", ["nothing", "the file changed", "no ranges"])
def test_a_later_run_finishes_what_an_earlier_gave_up(server, meanwhile):
    server.drops = [300, 0, 0, 0]
    with pytest.raises(DatasetError, match=r"stopped after 300 bytes.*Run this again"):
        download(server.url)
    server.ranges = meanwhile != "no ranges"
    server.body = server.body[::-1] if meanwhile == "the file changed" else server.body
    assert download(server.url).read_bytes() == server.body
    assert server.requests[-1][1] == "bytes=300-"


@pytest.mark.parametrize("status", [403, 404])
def test_a_refusal_is_reported_at_once(server, status):
    server.status = status
    with pytest.raises(DatasetError, match=f"127.0.0.1.*{status}.*by hand"):
        download(server.url)
    assert len(server.requests) == 1


def test_a_web_page_is_not_kept_as_the_file(server):
    server.content_type = "text/html"
    with pytest.raises(DatasetError, match="web page"):
        download(server.url)

import hashlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from cifar_lab.config.schema.data import DataConfig, DownloadConfig
from cifar_lab.data.load import load_dataset
from cifar_lab.errors import CifarLabError
from tests.data.layouts import WRITERS, sample


class Host(BaseHTTPRequestHandler):
    """The path lists how to behave on the first request, the second, and so on."""

    def do_GET(self):
        server = self.server
        server.requests.append((self.path[1:], self.headers["Range"]))
        script = self.path[1:].split(",")
        asked = sum(path == self.path[1:] for path, _ in server.requests)
        habit = script[min(asked, len(script)) - 1]
        content = server.content[::-1] if habit.startswith("wrong") else server.content
        start = int((self.headers["Range"] or "bytes=0-")[6:-1]) if habit != "norange" else 0
        if habit == "busy" or start >= len(content):
            return self.send_error(503 if habit == "busy" else 416)
        if habit == "silent":
            return time.sleep(1.5)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(content) - start))
        self.end_headers()
        if habit in ("cut", "stall", "wrongcut"):
            self.wfile.write(content[start:20_000])
            time.sleep(1.5 if habit == "stall" else 0)
        elif habit in ("trickle", "brisk"):
            size = 1 if habit == "trickle" else 100
            with suppress(OSError):
                for position in range(start, start + 200 * size, size):
                    self.wfile.write(content[position : position + size])
                    time.sleep(0.02)
        elif habit == "85kB/s":
            with suppress(OSError):
                for position in range(start, len(content), 850):
                    self.wfile.write(content[position : position + 850])
                    time.sleep(0.01)
        else:
            self.wfile.write(content[start:])

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setattr("cifar_lab.data.readers.download._PAUSE", 0)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Host)
    server.requests = []
    server.content = WRITERS["python archive"](tmp_path / "origin", sample()).read_bytes()
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def fetch(*habits, port=server.server_port):
        download = DownloadConfig(
            mirrors=[f"http://127.0.0.1:{port}/{habit}" for habit in habits],
            md5=hashlib.md5(server.content).hexdigest(),
            timeout_seconds=0.5,
        )
        dataset = load_dataset(DataConfig(root=str(tmp_path / "data"), download=download))
        assert len(dataset.train) == 20
        assert (tmp_path / "data" / "cifar-10-python.tar.gz").read_bytes() == server.content
        return server.requests

    server.fetch = fetch
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("script", ["cut,fine", "stall,fine", "cut,norange"])
def test_an_interrupted_transfer_asks_for_the_rest(host, script):
    assert host.fetch(script) == [(script, None), (script, "bytes=20000-")]


@pytest.mark.parametrize("habit", ["busy", "silent", "stall", "wrong", "wrongcut", "trickle"])
def test_a_bad_mirror_is_left_for_the_next(host, habit):
    paths = [path for path, _ in host.fetch(habit, "fine")]
    assert (paths[0], paths[-1]) == (habit, "fine")
    assert paths.count(habit) <= 2


def test_a_host_that_delivers_too_slowly_hands_its_bytes_on_to_the_next(host):
    (_, first), (mirror, rest), *_ = host.fetch("85kB/s", "fine")
    assert (first, mirror) == (None, "fine")
    assert 0 < int(rest.removeprefix("bytes=").removesuffix("-")) < len(host.content)


def test_when_all_are_slow_the_quickest_gets_the_second_round(host):
    paths = [path for path, _ in host.fetch("trickle,fine", "brisk,fine")]
    assert paths == ["trickle,fine", "brisk,fine", "brisk,fine"]


def test_a_busy_host_is_asked_again(host):
    assert len(host.fetch("busy,fine")) == 2


def test_a_later_run_resumes_and_then_fetches_nothing(host):
    with pytest.raises(CifarLabError, match="503"):
        host.fetch("cut,busy")
    assert host.fetch("fine")[-1] == ("fine", "bytes=20000-")
    host.requests.clear()
    assert host.fetch("fine") == []


def test_wrong_bytes_are_never_kept(host, tmp_path):
    with pytest.raises(CifarLabError, match="its checksum is"):
        host.fetch("wrong")
    assert not any(path.stat().st_size for path in (tmp_path / "data").iterdir())


def test_jobs_that_start_together_fetch_once(host):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(host.fetch, ["stall,fine"] * 3))
    assert len(host.requests) == 2


def test_offline_it_says_where_to_put_a_copy(host, tmp_path):
    with socket.socket() as deaf, pytest.raises(CifarLabError) as caught:
        deaf.bind(("127.0.0.1", 0))
        host.fetch("fine", port=deaf.getsockname()[1])
    assert str(tmp_path / "data") in str(caught.value)
    assert "Put cifar-10-python.tar.gz in that folder" in str(caught.value)


def test_other_pictures_in_the_folder_do_not_stand_in_for_the_download(host, tmp_path, capsys):
    photos = WRITERS["folders"](tmp_path / "staging", sample(("holiday", "screens")))
    (photos / "train").rename(tmp_path / "data")
    assert len(host.fetch("fine")) == 1
    assert "To train on it, add data=folder" in capsys.readouterr().out

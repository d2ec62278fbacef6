"""URLs with passwords and tokens work, and the secrets go nowhere."""

import base64
import functools
import gzip
import http.server
import os
import threading

import pytest
from support.sparse import clicks, command, train, write_libsvm

from looseknit.files.paths import locate, stamp
from looseknit.redaction import without_secrets
from looseknit.runs.folder import RunFolder

SECRET = "made[up]hunter2"


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("http://al:pw@host:80/a@2x.png", "http://***@host:80/a@2x.png"),
        ("ftp://al:p@s#s@host/a is gone", "ftp://***@host/a is gone"),
        ("sftp://al:two words@host/a", "sftp://***@host/a"),
        ("s3://KEY:se/cr+et@bucket/a", "s3://***@bucket/a"),
        ("https://token@host/a, http://a:1@b", "https://***@host/a, http://***@b"),
        ("url='https://h/a?day=3&sig=a%2Fb.c'.", "url='https://h/a?day=3&sig=***'."),
        ("https://h/a?X-Amz-Date=1&t=0123456789abcdef", "https://h/a?X-Amz-Date=***&t=***"),
        ("https://h/a?0123456789abcdef", "https://h/a?***"),
        ("hdfs://al@node:8020/a@b s3://b/day_?.gz http://[::1]:80/a@b", None),
        ("http://host:80 is down: write to al@host", None),
    ],
)
def test_only_secrets_are_hidden(text, shown):
    assert without_secrets({"data": [text]}) == {"data": [shown or text]}
    assert without_secrets(shown) == shown


class Guarded(http.server.SimpleHTTPRequestHandler):
    def send_head(self):
        login = base64.b64encode(f"al:{SECRET}".encode()).decode()
        if self.headers["Authorization"] == f"Basic {login}" or self.path.endswith("hunter2"):
            return super().send_head()
        self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(tmp_path):
    handler = functools.partial(Guarded, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("url", ["http://al:{1}@{0}/a.svm.gz", "http://{0}/a.svm.gz?token={1}"])
def test_a_run_from_a_secret_url_resumes_and_keeps_no_secret(tmp_path, host, capsys, url):
    rows = write_libsvm(tmp_path / "a.svm", *clicks(100)).read_bytes()
    (tmp_path / "a.svm.gz").write_bytes(gzip.compress(rows))
    url, options = url.format(host, SECRET), ["--epochs=2", "--checkpoint-epochs=1"]
    run = train(tmp_path / "run", url, *options)
    (run / "model.safetensors").unlink()
    command("resume", run, code=2)
    train(run, url, *options)
    command("predict", run, url, "--out", run / "p.csv")
    command("report", run, "--out", run / "report.html")
    command("evaluate", run, url.replace("a.svm", "b.svm"), code=2)
    said = capsys.readouterr().err
    assert "give the command that began it again" in said and "Resuming" in said
    files = [path.read_bytes() for path in run.rglob("*") if path.is_file()]
    assert not any(b"hunter2" in text for text in [said.encode(), *files])


def test_a_class_that_is_a_url_is_stored_as_it_is(tmp_path):
    classes = ["https://h/a?key=1", "https://h/a?key=2"]
    (folder := RunFolder(tmp_path)).write_config({}, {"classes": classes}, {})
    assert folder.read_config()["task"]["classes"] == classes


def test_a_file_on_a_web_server_that_changes_is_not_taken_from_a_cache(tmp_path, host):
    (file := tmp_path / "a").write_text("old")
    os.utime(file, (0, 0))
    before = stamp(path := locate(f"http://al:{SECRET}@{host}/a"))
    assert stamp(path) == before
    file.write_text("new")
    assert stamp(path) != before

"""Object store behavior outside the contract tests: URL parsing, and S3 timeouts, failures and interrupts."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sidstream.errors import InvalidInput, Unavailable
from sidstream.storage.object_store import open_object_store


@pytest.mark.parametrize("prefix", ["file://", "file://localhost", "file://LOCALHOST"])
def test_a_file_url_is_an_absolute_path(tmp_path, prefix):
    open_object_store(f"{prefix}{tmp_path}/my%20sids", "index").put("directory/a", b"a")
    assert (tmp_path / "my sids/index/directory/a").read_bytes() == b"a"


@pytest.mark.parametrize("url", ["file://server/sids", "file://sids", "file://", "file:/sids"])
def test_any_other_file_url_is_rejected(url):
    with pytest.raises(InvalidInput, match=r"storage\.url.*file:///PATH"):
        open_object_store(url)


def test_every_call_to_an_unresponsive_s3_times_out(s3):
    storage = open_object_store(s3.create_bucket_url())
    calls = [
        lambda: storage.put("directory/a", b"a"),
        lambda: storage.get("directory/a"),
        lambda: storage.list_names("directory"),
        lambda: storage.delete("directory/b"),
    ]
    started_at = time.monotonic()
    with ThreadPoolExecutor(len(calls)) as executor, s3.block_requests():
        for future in [executor.submit(call) for call in calls]:
            with pytest.raises(Unavailable, match=r"cannot use storage.*Timeout"):
                future.result(15)
    assert time.monotonic() - started_at < 15
    assert "directory/b" not in storage.list_names("directory")


_UPLOAD = """
import signal, sys
from sidstream.storage.object_store import open_object_store
signal.signal(signal.SIGINT, signal.default_int_handler)
open_object_store(sys.argv[1]).put("directory/a", bytes(int(sys.argv[2])))
"""


@pytest.mark.parametrize(("size", "request_marker"), [(100, "uploads"), (11 << 20, "partNumber=1")])
def test_ctrl_c_during_an_upload_leaves_no_partial_file(s3, size, request_marker):
    url = s3.create_bucket_url()

    def send_sigint(request):
        if request_marker in request["QUERY_STRING"]:
            process.send_signal(signal.SIGINT)

    with s3.intercept_requests(send_sigint):
        process = subprocess.Popen([sys.executable, "-c", _UPLOAD, url, str(size)], stderr=subprocess.PIPE)
        assert b"KeyboardInterrupt" in process.communicate()[1]
    storage = open_object_store(url)
    assert [len(storage.get(name)) for name in storage.list_names("directory")] in ([], [size])


@pytest.mark.parametrize("request_marker", ["uploads", "partNumber=1", "partNumber=2"])
def test_a_partially_failed_upload_leaves_no_file(s3, request_marker):
    storage = open_object_store(f"{s3.create_bucket_url()}&allow_delayed_open=true")
    with s3.intercept_requests(lambda request: request_marker in request["QUERY_STRING"]), pytest.raises(Unavailable):
        storage.put("directory/a", bytes(11 << 20))
    assert storage.list_names("directory") == []

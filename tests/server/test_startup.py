"""The errors of `sidstream serve` that precede any connection to Kafka or Redis."""

import socket
import subprocess
import sys

import pytest

from sidstream.errors import InvalidInput
from sidstream.server.service import bind_socket
from sidstream.settings import ServerSettings, load_settings


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_an_address_other_than_loopback_requires_a_token(host):
    with pytest.raises(InvalidInput, match="SIDSTREAM_SERVER__TOKEN"):
        bind_socket(ServerSettings(host=host, port=0))


def test_a_port_in_use_names_the_setting():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(InvalidInput, match=r"server\.port"):
        bind_socket(ServerSettings(port=listener.getsockname()[1]))


@pytest.mark.parametrize("token", ["hunter2", "hunter2" * 3 + "\n"])
def test_an_invalid_token_is_rejected_and_not_printed(token, monkeypatch):
    monkeypatch.setenv("SIDSTREAM_SERVER__TOKEN", token)
    with pytest.raises(InvalidInput, match=r"server\.token") as error:
        load_settings()
    assert "hunter2" not in str(error.value)


def test_a_missing_framework_names_the_extra():
    program = "import sys; sys.modules['uvicorn'] = None; from sidstream.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "serve", "--version", "1"], capture_output=True, text=True)
    assert result.stderr == "Error: 'uvicorn' is not installed: pip install 'sidstream[serve]'\n"

"""Requests that schemathesis derives from the OpenAPI description, valid and not."""

import subprocess
import sys
from pathlib import Path


def test_no_request_gives_a_5xx(server, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed", "1"]
    command += ["--checks", "not_a_server_error", "--phases", "fuzzing", "--max-examples", "25", "--no-color"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:]
    assert 'route="/v1/completions",status="400"' in server.call("/metrics").text

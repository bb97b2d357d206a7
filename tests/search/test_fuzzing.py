"""Generated requests never get a 5xx."""

import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from evit_jax.jpeg.header import HEADER_BYTES


@pytest.mark.thorough
@pytest.mark.parametrize("examples", [10, pytest.param(300, marks=pytest.mark.slow)])
def test_schemathesis_finds_no_server_error(url, full_index, tmp_path, examples):
    options = f"--checks not_a_server_error --max-examples {examples} --seed 0 --generation-database none"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", *options.split()]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 18" in result.stdout


@settings(
    max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(
    st.lists(
        st.tuples(st.integers(0, HEADER_BYTES) | st.integers(0, 30_000), st.integers(0, 255)), max_size=3
    )
)
def test_changed_cipher_files_are_answered_or_refused(http, archive, changes):
    """Random bytes never get past the header, so schemathesis alone would not reach the walker."""
    data = bytearray(archive.files["kind0/photo0.jpg"])
    for position, value in changes:
        data[position] = value
    assert http.post("/search", content=bytes(data)).status_code in (200, 400)
    assert http.put("/images/a", content=bytes(data)).status_code in (200, 201, 400)

"""Valkey is not in Debian 12, so a machine with no conda client may well lack it."""

import shutil

import pytest

needs_valkey = pytest.mark.skipif(not shutil.which("valkey-server"), reason="needs valkey-server")

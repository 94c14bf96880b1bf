"""The set-up script and the rules that the test suite itself keeps."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "skipping",
    [
        "def test_it(): pytest.skip('no server')",
        "pytest.skip('no server', allow_module_level=True)",
    ],
)
@pytest.mark.parametrize(("ci", "passes"), [("", True), ("true", False)])
def test_a_skip_fails_only_under_ci(tmp_path, skipping, ci, passes):
    shutil.copy(ROOT / "conftest.py", tmp_path)
    (tmp_path / "test_skip.py").write_text(f"import pytest\n{skipping}")
    (tmp_path / "test_other.py").write_text("def test_other(): pass")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-ra"],
        cwd=tmp_path,
        env=os.environ | {"CI": ci, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert (result.returncode == 0) == passes, result.stdout
    assert "no server" in result.stdout


def fake_cargo(directory, version):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "cargo").write_text(f"#!/bin/sh\necho cargo {version}")
    (directory / "cargo").chmod(0o755)


@pytest.fixture
def check_tools(tmp_path):
    """Runs the check in a copy of the checkout, on a machine with Python and only an old Rust."""
    for name in ("infra/setup.sh", "Cargo.toml"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    programs = tmp_path / "bin"
    fake_cargo(programs, "1.65.0")
    for name in ("bash", "basename", "cut", "dirname", "ln", "mkdir", "sed", "sort"):
        (programs / name).symlink_to(shutil.which(name))
    environment = {"PATH": str(programs), "HOME": str(tmp_path), "PYTHON": sys.executable}
    return lambda: subprocess.run(
        [tmp_path / "infra/setup.sh", "tools"], env=environment, capture_output=True, text=True
    )


def test_all_that_is_lacking_is_named_in_one_install_line(check_tools):
    result = check_tools()
    needs, install_line = result.stderr.splitlines()
    assert result.returncode == 1
    assert "a C compiler, Rust" in needs
    assert "build-essential" in install_line
    assert "rustup" in install_line


def test_a_recent_rust_off_the_path_is_used(check_tools, tmp_path):
    fake_cargo(tmp_path / ".cargo/bin", "1.100.0")
    assert "Rust" not in check_tools().stderr
    assert (tmp_path / ".tools/rust-bin").resolve() == tmp_path / ".cargo/bin"


@pytest.mark.parametrize(("offered", "source"), [("1.100.0", "cargo-web"), ("1.85.0", "rustup")])
def test_rust_comes_from_apt_if_that_has_a_recent_one(check_tools, tmp_path, offered, source):
    (tmp_path / "bin/cargo").unlink()
    apt_cache = tmp_path / "bin/apt-cache"
    apt_cache.write_text(
        f"#!/bin/sh\n[ $2 = cargo ] && version=0.66.0 || version={offered}\n"
        'echo "  Candidate: $version+dfsg1-1~deb12u2"'
    )
    apt_cache.chmod(0o755)
    install_line = check_tools().stderr.splitlines()[-1]
    assert [name for name in ("cargo-web", "rustup") if name in install_line] == [source]

"""The Rust programs, and the system's libraries that they and the bundled wheels need."""

import os
import re
from pathlib import Path

from infra.deb.tools import fail, files_in, install, run
from infra.hatch_build import PYO3_SETTINGS

LIBRARIES = {
    r"(ld-linux.*|lib(c|m|mvec|dl|rt|util|pthread|resolv))\.so\.\d": "libc6",
    r"libgcc_s\.so\.1": "libgcc-s1",
    r"libstdc\+\+\.so\.6": "libstdc++6",
    r"libz\.so\.1": "zlib1g",
}


def compile_all(target: Path) -> None:
    run("cargo", "build", "--release", "--locked", "--target-dir", target, **PYO3_SETTINGS)


def install_program(target: Path, name: str, destination: Path) -> None:
    """Panic messages name source files by this machine's directories, which are blanked here.

    `--remap-path-prefix` would do it too, but only by compiling everything a second time.
    """
    built = target / "release" / name
    if not built.exists():
        fail(f"{built} is missing; run `make setup`")
    install(built, destination, executable=not name.endswith(".so"))
    cargo_home = Path(os.environ.get("CARGO_HOME") or Path.home() / ".cargo")
    rustup_home = Path(os.environ.get("RUSTUP_HOME") or Path.home() / ".rustup")
    content = destination.read_bytes()
    for directory, below in (
        (cargo_home, b"/registry/src/"),
        (rustup_home, b"/toolchains/"),
        (target, b"/release/build/"),
    ):
        # Of the same length, so that nothing in the file moves.
        prefix = os.fsencode(directory)
        content = content.replace(prefix + below, b"/" * len(prefix) + below)
    destination.write_bytes(content)


def library_dependencies(root: Path) -> list[str]:
    """For a Depends field, from what the package's binaries ask of the dynamic linker."""
    binaries = [file for file in files_in(root) if _is_elf(file)]
    if not binaries:
        return []
    headers = run("objdump", "--private-headers", *binaries)
    needed = set(re.findall(r"NEEDED +(\S+)", headers)) - {file.name for file in binaries}
    packages = {_package_of(library) for library in needed}
    glibc = max(map(int, re.findall(r" GLIBC_2\.(\d+)", headers)))
    return [f"libc6 (>= 2.{glibc})", *sorted(packages - {"libc6"})]


def _is_elf(file: Path) -> bool:
    with file.open("rb") as opened:
        return opened.read(4) == b"\x7fELF"


def _package_of(library: str) -> str:
    known = [package for pattern, package in LIBRARIES.items() if re.fullmatch(pattern, library)]
    if not known:
        fail(f"a binary needs {library}; add its Debian package to infra/deb/native.py")
    return known[0]

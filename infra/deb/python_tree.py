"""The virtual environment in /usr/lib/memtrade, which memtrade-common and memtrade-broker share."""

import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from infra.deb.tools import CHECKOUT, HERE, files_in, run

PREFIX = Path("usr/lib/memtrade")
CONSTRAINTS = (CHECKOUT / "constraints.txt", HERE / "constraints.txt")
# The agent's few dependencies are the broker's too, so they are in the common package.
EXTRAS = {"common": "producer", "broker": "producer,broker"}
# Their test suites are a third of their size. NumPy's stays, since its own modules import from it.
WITH_TESTS = ("pandas", "scipy", "statsmodels")


@dataclass(frozen=True)
class Interpreter:
    path: str
    version: str

    @classmethod
    def at(cls, path: str) -> Self:
        return cls(path, run(path, "-c", "import sys; print('%d.%d' % sys.version_info[:2])"))

    @property
    def site_packages(self) -> Path:
        return PREFIX / f"lib/python{self.version}/site-packages"

    def compile(self, tree: Path) -> None:
        """Bytecode that a package owns goes with it. Unchecked, it is never written again."""
        run(
            *(self.path, "-m", "compileall", "-q", "-f", "--invalidation-mode=unchecked-hash"),
            *("-s", tree, "-p", "/" / self.site_packages, tree),
            PYTHONHASHSEED="0",
        )


def build_wheel(directory: Path) -> Path:
    """Only the Python. The Rust is divided among the packages."""
    command = (sys.executable, "-m", "hatchling", "build", "--target=wheel")
    run(*command, "--directory", directory, HATCH_BUILD_NO_HOOKS="true")
    (wheel,) = directory.glob("*.whl")
    return wheel


def fetch_dependencies(python: Interpreter, wheel: Path, directory: Path) -> None:
    """Fills `directory`/common, and `directory`/broker with what that adds to it."""
    own = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    for name, extras in EXTRAS.items():
        run(
            *(sys.executable, "-m", "pip", "--python", python.path, "install", "--quiet"),
            *("--only-binary=:all:", "--no-compile", "--ignore-installed", "--no-warn-conflicts"),
            *("--root-user-action=ignore", *(f"--constraint={it}" for it in CONSTRAINTS)),
            *("--target", directory / name, f"{wheel}[{extras}]"),
        )
        # The scripts in bin name the interpreter of this build, and none of them is needed.
        for unwanted in {*own, "bin"}:
            shutil.rmtree(directory / name / unwanted, ignore_errors=True)
    common, broker = directory / "common", directory / "broker"
    for file in files_in(common):
        (broker / file.relative_to(common)).unlink(missing_ok=True)
    for package in WITH_TESTS:
        for tests in list((broker / package).rglob("tests")):
            shutil.rmtree(tests, ignore_errors=True)
    for path in sorted(broker.rglob("*"), reverse=True):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()
    for tree in (common, broker):
        # These list scripts that were removed, by hashes that depend on where the build ran.
        for record in tree.glob("*.dist-info/RECORD"):
            record.unlink()
        python.compile(tree)


def add_memtrade(python: Interpreter, wheel: Path, root: Path) -> None:
    unpacked = wheel.with_suffix("")
    zipfile.ZipFile(wheel).extractall(unpacked)
    python.compile(unpacked)
    shutil.copytree(unpacked, root / python.site_packages, dirs_exist_ok=True)
    (root / PREFIX / "pyvenv.cfg").write_text(
        "home = /usr/bin\ninclude-system-site-packages = false\n"
    )

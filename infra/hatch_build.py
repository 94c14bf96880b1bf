"""Builds the Rust extension and executables into the wheel."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

EXECUTABLES = ["memtrade-slabd"]


class NativeBuildHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        environment = os.environ | {
            "PYO3_PYTHON": sys.executable,
            "PYO3_BUILD_EXTENSION_MODULE": "1",
        }
        subprocess.run(["cargo", "build", "--release"], cwd=self.root, env=environment, check=True)
        built = Path(self.root, environment.get("CARGO_TARGET_DIR", "target"), "release")
        extension = Path(self.root, "consumer-sdk/memtrade/_core.abi3.so")
        # Overwriting in place would crash processes that have the old file mapped.
        extension.unlink(missing_ok=True)
        shutil.copy(built / "lib_core.so", extension)
        build_data["artifacts"].append("*.abi3.so")
        for name in EXECUTABLES:
            build_data["shared_scripts"][str(built / name)] = name
        platform = sysconfig.get_platform().replace("-", "_")
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

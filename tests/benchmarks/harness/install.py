"""The programs that are measured. Each is built or installed on first use."""

import os
import platform
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
REPOSITORY_ROOT = PACKAGE_DIRECTORY.parents[1]
SHARED_CACHE_DIRECTORY = Path(os.environ.get("TURNBRIDGE_CACHE", Path.home() / ".cache/turnbridge"))
CACHE_DIRECTORY = SHARED_CACHE_DIRECTORY / "bench"
COPILOT_VERSION = "1.0.102"
CONDA_PACKAGES = {"rg": "ripgrep=15.2.0", "bwrap": "bubblewrap=0.11.1"}


def _run_installer(*command: str | Path, cwd: Path = CACHE_DIRECTORY, env: dict[str, str] | None = None) -> None:
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    subprocess.run(command, cwd=cwd, env=env, stdout=sys.stderr, check=True)


@cache
def build_release(name: str) -> Path:
    """Returns the release build of a workspace program, such as `agent-host` or `examples/bench-host`."""
    if directory := os.environ.get("TURNBRIDGE_BIN"):
        return Path(directory, name)
    kind = "--example" if name.startswith("examples/") else "--bin"
    _run_installer(
        "cargo",
        "build",
        "--release",
        "--workspace",
        "--target-dir",
        "target",
        kind,
        Path(name).name,
        cwd=REPOSITORY_ROOT,
    )
    return REPOSITORY_ROOT / "target/release" / name


@cache
def build_bench_tools() -> Path:
    _run_installer("cargo", "build", "--quiet", "--release", "--target-dir", "target", cwd=PACKAGE_DIRECTORY)
    return PACKAGE_DIRECTORY / "target/release/bench-tools"


@cache
def install_python_sdk() -> tuple[Path, Path]:
    python = CACHE_DIRECTORY / "venv/bin/python"
    if not python.exists():
        _run_installer(sys.executable, "-m", "venv", "venv")
    _run_installer(
        python,
        "-m",
        "pip",
        "install",
        "-q",
        "--disable-pip-version-check",
        "-r",
        PACKAGE_DIRECTORY / "peers/requirements.txt",
    )
    return python, PACKAGE_DIRECTORY / "peers/python_sdk.py"


@cache
def install_js_sdk() -> tuple[Path, Path]:
    # Node looks for packages beside the script, so the script is copied next to them.
    directory = CACHE_DIRECTORY / "js"
    shutil.copytree(PACKAGE_DIRECTORY / "peers", directory, dirs_exist_ok=True)
    _run_installer("npm", "install", "--silent", "--ignore-scripts", cwd=directory)
    return find_program("node"), directory / "js_sdk.mjs"


@cache
def install_copilot() -> Path:
    """Installs the native runtime that the Copilot SDK starts, which uses fewer resources than the `copilot` CLI."""
    directory = CACHE_DIRECTORY / f"copilot-{COPILOT_VERSION}"
    runtime_glob = "home/.cache/copilot/pkg/*/*/prebuilds/linux-*/copilot-runtime"
    if not any(directory.glob(runtime_glob)):
        architecture = "arm64" if platform.machine() == "aarch64" else "x64"
        package = f"copilot@npm:@github/copilot-linux-{architecture}@{COPILOT_VERSION}"
        _run_installer("npm", "install", "--silent", "--ignore-scripts", "--prefix", directory, package)
        offline_env = {"HOME": str(directory / "home"), "COPILOT_OFFLINE": "true", "COPILOT_AUTO_UPDATE": "false"}
        _run_installer(directory / "node_modules/copilot/copilot", "--version", env=offline_env)
    return next(directory.glob(runtime_glob))


@cache
def install_conda_program(name: str) -> Path:
    package = CONDA_PACKAGES[name]
    directory = CACHE_DIRECTORY / package.replace("=", "-")
    if not directory.exists():
        _run_installer(
            "micromamba", "create", "-q", "-y", "-p", directory, "--override-channels", "-c", "conda-forge", package
        )
    return directory / "bin" / name


def find_program(name: str) -> Path:
    return Path(shutil.which(name) or sys.exit(f"the benchmarks need {name} on PATH"))

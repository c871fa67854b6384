"""Finds the packages and compiles the core. All else about the build is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

# The wheel adds one top-level name: `exporter` or `server` would collide inside users' training code.
FOLDERS = {"kvexport": "exporter", "kvexport.backends": "backends", "kvexport.server": "server"}
CORE = Path("exporter/core")

# Without contraction, a sum is rounded the same way whether or not the processor can fuse a multiplication into it.
FLAGS = ["-O3", "-g0", "-ffp-contract=off"]

# Left to itself, Zig compiles for this very processor.
ZIG = [sys.executable, "-m", "ziglang", "cc", "-mcpu=baseline"]


def packages() -> list[str]:
    inner = [f"{package}.{name}" for package, folder in FOLDERS.items() for name in find_packages(folder)]
    return [*FOLDERS, *inner]


def extensions() -> list[Extension]:
    shared = sorted(str(path) for path in CORE.iterdir() if path.suffix in (".pxd", ".pxi", ".h"))
    return [
        Extension(
            f"kvexport.core.{source.stem}",
            [str(source)],
            depends=shared,
            include_dirs=[str(CORE)],
            extra_compile_args=FLAGS,
        )
        for source in sorted(CORE.glob("*.pyx"))
    ]


def compiles(command: str) -> bool:
    """That it is there is not enough: it may lack the C library's headers, or be the stub that macOS comes with."""
    words = [*shlex.split(command), "-fsyntax-only", "-xc", "-"]
    found = shutil.which(words[0])
    return bool(found) and not subprocess.run(words, input=b"#include <stdio.h>", capture_output=True).returncode


def stand_in_compiler() -> list[str] | None:
    """What to use, if the user has chosen none and the one that built Python is not here."""
    if os.environ.get("CC") or compiles(sysconfig.get_config_var("CC")):
        return None
    return ["cc"] if compiles("cc") else ZIG


def require_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = sysconfig.get_python_version()
        raise PlatformError(
            f"kvexport compiles a small core, which takes Python's headers, and {sysconfig.get_path('include')} has no "
            f"Python.h. Install them and try again: `apt-get install python{version}-dev` on Debian or Ubuntu, "
            f"`dnf install python{version}-devel` on Fedora or Red Hat, `apk add python3-dev` on Alpine."
        )


class BuildCore(build_ext):
    def build_extensions(self) -> None:
        require_headers()
        if compiler := stand_in_compiler():
            os.environ.setdefault("ZIG_GLOBAL_CACHE_DIR", str(Path(self.build_temp, "zig").resolve()))
            link = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
            self.compiler.set_executables(
                compiler_so=[*compiler, "-fPIC", "-fwrapv", "-DNDEBUG"], linker_so=[*compiler, "-shared", *link]
            )
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        built = Path(self.get_ext_fullpath(extension.name))
        changed = max(Path(source).stat().st_mtime for source in [*extension.sources, *extension.depends])
        if self.force or not built.exists() or built.stat().st_mtime < changed:
            extension.sources = self.translated_to_c(extension)
            super().build_extension(extension)

    def translated_to_c(self, extension: Extension) -> list[str]:
        # Cython finds what a module cimports by its package's name, which no folder here has.
        named = Path(self.build_temp, "named")
        shutil.rmtree(named, ignore_errors=True)
        shutil.copytree(CORE, named / "kvexport/core", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
        (translated,) = cythonize(
            extension, build_dir=self.build_temp, include_path=[str(named)], force=True, quiet=True
        )
        return translated.sources


setup(
    packages=packages(),
    package_dir=FOLDERS,
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildCore},
    # It is large, so it is fetched only where it is needed.
    setup_requires=["ziglang>=0.13"] if stand_in_compiler() == ZIG else [],
)

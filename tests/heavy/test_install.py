"""The package as users get it: from a wheel, a git URL and the Dockerfile's source, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
import zipfile

import httpx
import numpy as np
import pytest

from kvexport import __version__
from tests.support.redis import HOST, free_port
from tests.support.services import serving
from tests.support.source import PACKAGES, ROOT, copy_source

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]

EXAMPLE = ROOT / "examples" / "recommender.npz"


def call(*words, **settings):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True, **settings).stdout


def functions_with_avx(module):
    """Only those that are chosen at run time may have it, and their names say so."""
    functions = re.split(r"^\w+ <(.+)>:$", call("objdump", "--disassemble", module), flags=re.MULTILINE)
    return [name for name, code in zip(functions[1::2], functions[2::2], strict=True) if re.search("%[yz]mm", code)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    source = copy_source(tmp_path_factory.mktemp("source"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for words in (["init", "--quiet"], ["add", "."], ["commit", "--message", "Source"]):
        call(*git, *words, cwd=source)
    return source


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    out = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--outdir", out, source, cwd=out)  # By way of the source distribution.
    return next(out.glob("*.whl"))


def test_the_wheel_holds_every_file_under_one_name(source, wheel):
    files = {
        f"{package}/{file.relative_to(source / folder)}"
        for folder, package in PACKAGES.items()
        for file in (source / folder).rglob("*")
        if file.is_file() and file.suffix not in (".h", ".pxd", ".pxi")
    }
    expected = {re.sub(r"\.pyx$", sysconfig.get_config_var("EXT_SUFFIX"), file) for file in files}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected
    assert wheel.name.startswith(f"kvexport-{__version__}-")


@pytest.mark.parametrize("origin", ["wheel", "git", "a directory, without a compiler"])
def test_an_install_exports_and_serves(origin, source, request, redis_url, tmp_path):
    call(os.environ.get("KVEXPORT_TEST_PYTHON", sys.executable), "-m", "venv", tmp_path / "env")
    python, kvexport = tmp_path / "env/bin/python", tmp_path / "env/bin/kvexport"
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    if origin == "wheel":
        requirement = request.getfixturevalue("wheel")
    elif origin == "git":
        requirement = f"git+file://{source}"
    else:  # As in the Dockerfile.
        requirement, environment["PATH"] = copy_source(tmp_path / "source"), str(python.parent)
    install = [python, "-m", "pip", "install", "--verbose", "--no-compile", requirement]
    log = call(*install, env=environment, stderr=subprocess.STDOUT)
    assert ("ziglang" in log) == ("without a compiler" in origin)

    modules = list(tmp_path.glob("env/lib/*/site-packages/kvexport/core/*.so"))
    assert len(modules) == len(list(source.glob("exporter/core/*.pyx")))
    assert all("avx" in function for module in modules for function in functions_with_avx(module))

    script = "import importlib.metadata as m; print(*{file.parts[0] for file in m.files('kvexport')} - {'..'})"
    assert {name for name in call(python, "-c", script, cwd=tmp_path).split() if "dist-info" not in name} == {
        "kvexport"
    }

    for store in ("lmdb://lmdb", "rocksdb://rocksdb", redis_url):
        call(kvexport, "export", EXAMPLE, "--store", store, "--workers", 2, cwd=tmp_path)
        port = free_port()
        with serving([kvexport, "serve", "--store", store, "--port", port], port, cwd=tmp_path):
            url = f"http://{HOST}:{port}"
            reply = httpx.get(f"{url}/v1/models/recommender/tables/user_embedding?key=7").json()
            assert "<title>kvexport" in httpx.get(url).text
        assert np.array_equal(
            np.float32(reply["tables"]["user_embedding"]["vectors"]), np.load(EXAMPLE)["user_embedding"][[7]]
        )


def test_without_the_headers_of_python_the_build_says_what_to_install(tmp_path):
    setup = copy_source(tmp_path) / "setup.py"
    # Taking the real ones away would break every other build on this machine.
    setup.write_text(setup.read_text().replace('"Python.h").exists', '"Absent.h").exists'))
    with pytest.raises(subprocess.CalledProcessError) as caught:
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=tmp_path, stderr=subprocess.STDOUT)
    assert f"apt-get install python{sysconfig.get_python_version()}-dev" in caught.value.stdout


def test_make_installs_again_only_when_the_core_changes(tmp_path):
    shutil.copy(ROOT / "Makefile", source := copy_source(tmp_path))
    (source / ".venv").mkdir()
    for stamp in ("made", "with-test"):
        (source / ".venv" / stamp).touch()
    for changed, again in (("exporter/store.py", False), ("exporter/core/sums.h", True)):
        os.utime(source / changed, (time.time() + 9,) * 2)
        assert ("pip install" in call("make", "--dry-run", "test", cwd=source)) == again


@pytest.mark.parametrize(("platform", "wheel"), [("linux", "cp310-manylinux"), ("macos", "cp313-macosx_arm64")])
def test_cibuildwheel_takes_its_configuration(platform, wheel):
    assert wheel in call(
        sys.executable, "-m", "cibuildwheel", "--platform", platform, "--print-build-identifiers", ROOT
    )

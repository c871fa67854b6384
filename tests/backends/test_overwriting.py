"""`cp` over a store cuts each file to nothing and writes it again, which must not kill those who have it mapped."""

import multiprocessing
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvexport
from kvexport.backends.errors import BadObjectError
from kvexport.backends.mapped import MappedFile
from tests.server.sample import lookup, rows
from tests.support.redis import wait_until
from tests.support.server import Server


def refuses(file):
    try:
        with file:
            return False
    except BadObjectError:
        return True


def test_a_writer_waits_for_the_read_under_way_and_later_reads_are_refused(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"whole")
    file = MappedFile(path, 5)
    with ThreadPoolExecutor(1) as pool:
        with file:
            cutting = pool.submit(os.truncate, path, 0)
            wait_until(lambda: refuses(file), "the writer to arrive")
            assert path.read_bytes() == b"whole"
        cutting.result()
    assert refuses(file)
    path.write_bytes(b"whole")
    assert not refuses(file)
    file.close()


def test_a_file_that_its_export_left_open_in_a_child_is_read(tmp_path):
    with (tmp_path / "data").open("wb"):
        file = MappedFile(tmp_path / "data", 0)
        assert not refuses(file)
    file.close()


@pytest.mark.heavy
@pytest.mark.parametrize("scheme", ["lmdb", "rocksdb"])
def test_a_server_outlives_copies_over_its_store_and_answers_again(tmp_path, scheme):
    keys, vectors = np.arange(20_000), np.random.default_rng(0).random((20_000, 2), np.float32)
    with kvexport.open_store(f"{scheme}://{tmp_path}/source") as store, store.writer("ranker") as writer:
        writer.add_rows("user", keys, vectors)
    shutil.copytree(tmp_path / "source", tmp_path / "served")

    def copy():
        for _ in range(20):
            subprocess.run(["cp", "-r", f"{tmp_path}/source/.", tmp_path / "served"], check=True)

    def answers():
        response = lookup(server, "user", keys[::4].tolist())
        assert response.status_code == 503 or (np.float32(rows(response)["vectors"]) == vectors[::4]).all()
        return response.status_code == 200

    url = f"{scheme}://{tmp_path}/served"
    with Server(url) as server, kvexport.open_store(url) as store, ThreadPoolExecutor(1) as pool:
        earlier = store.snapshot("ranker")
        assert answers() and earlier.lookup("user", [7]).found.all()
        copying = pool.submit(copy)
        while not copying.done():
            answers()
        copying.result()
        wait_until(answers, "the server to answer again")
        with kvexport.open_store(url) as again:  # It shares the files that `earlier` keeps open.
            assert again.snapshot("ranker").lookup("user", [7]).found.all()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_keeps_a_writer_waiting_after_its_parent_has_let_go(tmp_path):
    path = tmp_path / "data"
    path.write_bytes(b"whole")
    file, context = MappedFile(path, 5), multiprocessing.get_context("fork")
    reading, closed = context.Event(), context.Event()

    def read():
        with file:
            reading.set()
            assert closed.wait(60)
            with pytest.raises(BlockingIOError):
                os.open(path, os.O_WRONLY | os.O_NONBLOCK)

    with file:
        (child := context.Process(target=read)).start()
    assert reading.wait(60)
    file.close()
    closed.set()
    child.join()
    assert child.exitcode == 0

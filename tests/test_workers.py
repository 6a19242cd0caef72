"""Workers that die, in numbers."""

import pytest

JOBS = """
import ctypes, os, pathlib, threading
from collections import Counter
from harness.pool.pool import Pool
from harness.pool.server import Server
from harness.pool.worker import retire

def job(number):
    kind = number % 100
    if kind == 1:
        retire()
    elif kind == 2:
        ctypes.string_at(0)
    elif kind == 3:
        os._exit(0)
    return number

def spin(stop):
    while not stop.is_set():
        pass

if __name__ == "__main__":
    # A parent that is short of time hears of a death before it has read what the worker sent.
    stop = threading.Event()
    threading.Thread(target=spin, args=[stop], daemon=True).start()
    pool = Pool(server := Server(pathlib.Path.cwd(), (os.getpid,)))
    pool.grow(2)
    for number in range(600):
        pool.submit(number, job, number)
    replies = list(pool.replies.finished())
    server.close()
    stop.set()
    assert sorted(tag for tag, _ in replies) == list(range(600))
    print(sorted(Counter((tag % 100, value.kind) for tag, value in replies if value != tag).items()))
"""


def test_every_job_gets_its_own_answer_however_fast_workers_die(empty):
    run = empty.run("timeout", "120", "python", empty.write("jobs.py", JOBS))
    assert (run.status, run.text.strip()) == (0, "[((2, 'crashed'), 6), ((3, 'error'), 6)]")


def test_urgent_jobs_go_first_and_a_new_worker_is_warmed_up(empty):
    script = """
    import os, pathlib
    from harness.pool.pool import Pool
    from harness.pool.server import Server
    from harness.pool.worker import retire

    def job(name):
        retire()
        return name + os.environ.get("WARM", "")

    def warm_up():
        os.environ["WARM"] = "!"

    if __name__ == "__main__":
        pool = Pool(server := Server(pathlib.Path.cwd(), (os.getpid,)), warm_up=(warm_up,))
        for name in "aBcD":
            pool.submit(None, job, name, is_urgent=name.isupper())
        with pool.staffed(1):
            print(*(value for _, value in pool.replies.finished()))
        server.close()
    """
    assert empty.run("timeout", "120", "python", empty.write("jobs.py", script)).text.strip() == "B! D! a! c!"


@pytest.mark.slow
def test_judges_import_torch_while_pytest_does_and_still_get_its_later_environment(project):
    project.cases("""
    import os, sys

    HAD_TORCH = "torch" in sys.modules
    import torch

    def expected(a):
        assert HAD_TORCH and os.environ["SET_LATER"] and torch.get_num_threads() == 1
        return a

    @case(inputs=counting, reference=expected, dsl="torch")
    def same():
        return lambda a: a.clone()
    """)
    project.write("test_later.py", 'import os\nos.environ["SET_LATER"] = "1"')
    assert list(project.update(GOLDEN_JOBS="1").verdicts.values()) == ["new"]
    assert project.run("timeout", "60", "golden", "list").status == 0

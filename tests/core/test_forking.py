"""A fork during another thread's first calls, which import modules and load or compile kernels."""

import subprocess
import sys

import pytest

# Pauses a thread at the event named in argv[1], forks, and repeats the thread's calls in the child.
SCRIPT = """
import os, signal, sys, threading, time
import imgindex

event, index_directory, image_path = sys.argv[1:]
is_paused = threading.Event()

def pause_at_event(frame, trace_event, argument):
    name = f"{frame.f_globals.get('__name__')}:{frame.f_code.co_qualname}"
    if name == event:
        sys.settrace(None)
        is_paused.set()
        time.sleep(0.3)

def run_first_calls(name):
    with imgindex.open(f"{index_directory}/{name}", "a", workers=0) as index:
        index.add(image_path)
        assert index.query(image_path)[0].relation == "identical"

def run_thread():
    sys.settrace(pause_at_event)
    run_first_calls("parent")

thread = threading.Thread(target=run_thread)
thread.start()
while not is_paused.wait(0.1):
    assert thread.is_alive(), "the event did not occur"
if (child := os.fork()) == 0:
    signal.alarm(300)
    run_first_calls("child")
    os._exit(0)
thread.join()
sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize(
    "event",
    [
        "imgindex.imaging.source:<module>",
        "numba.core.types:<module>",
        "h5py._hl.files:<module>",  # after h5py has registered its own fork hooks
        "h5py:<module>",  # before it has
        "imgindex.native.kernels:_KernelCache.load_overload",  # under the lock that compiling also holds
        "imgindex.storage.connection:Connection.__init__",
    ],
)
def test_a_child_forked_during_a_first_call_can_make_that_call(event, tmp_path, photo_directory):
    arguments = [event, tmp_path, photo_directory / "00.png"]
    result = subprocess.run(
        [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, *arguments],
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (0, "")

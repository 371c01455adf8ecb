import subprocess
from concurrent.futures import ThreadPoolExecutor

from swarmctl.fleet.machine.calls import OpenStream, output_of
from tests.support.waiting import is_running, wait_for


def stream_of(script):
    process = subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE, start_new_session=True)
    return process, OpenStream(output_of(process))


def test_closing_a_silent_stream_wakes_its_reader_and_ends_the_program_with_its_children():
    process, stream = stream_of("sleep 600 & echo $!; wait")
    child = int(stream.take())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(stream.take)
        wait_for(waiting.running, "the reader")
        stream.close()
        assert waiting.result(30) is None
    assert process.returncode == -9
    wait_for(lambda: not is_running(child), "its child to end")


def test_a_stream_ends_when_its_program_does_and_not_when_it_falls_silent():
    process, stream = stream_of("sleep 0.3; printf late; exec >&-; sleep 0.3; exit 7")
    assert (stream.take(), stream.take(), process.returncode) == (b"late", None, 7)

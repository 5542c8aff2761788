import json
import logging
import subprocess
import sys
from types import SimpleNamespace

from mixwell_server.base import logs

CONTEXT = SimpleNamespace(invocation_metadata=tuple, peer=lambda: "here")


def log_with(style, code, **options):
    start = f"import logging, mixwell_server.base.logs as logs; logs.start_logging({style!r}, 'info')"
    source = f"{start}\nlog = logging.getLogger('mixwell_server')\n{code}"
    return subprocess.Popen([sys.executable, "-c", source], stderr=subprocess.PIPE, text=True, **options)


def test_a_line_has_its_fields_and_its_traceback_in_both_formats():
    code = "log.debug('no'); log.error('%s failed', 'it', extra={'job': 'a b'}, exc_info=KeyError(7))"
    line = json.loads(log_with("json", code).communicate()[1])
    assert {
        "level": "error",
        "event": "it failed",
        "job": "a b",
        "traceback": "KeyError: 7",
    }.items() <= line.items()
    assert log_with("text", code).communicate()[1].endswith(' error it failed job="a b"\nKeyError: 7\n')


def test_a_pipe_that_nobody_reads_blocks_nothing():
    with log_with("json", "for _ in range(15_000): log.info('line')") as process:
        assert process.wait(60) == 0


def test_a_burst_of_calls_is_sampled_and_hides_no_failure(caplog, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0.0)
    monkeypatch.setattr(logs, "time", clock)
    caplog.set_level(logging.INFO, "mixwell_server")
    log = logs.CallLog("StepChains")
    for number in range(1000):
        log.ended(CONTEXT, "ada", str(number), 0.001)
    log.ended(CONTEXT, "ada", "failed", 0.001, "NOT_FOUND", "gone")
    clock.monotonic = lambda: 1.0
    log.ended(CONTEXT, "ada", "", 0.001)
    assert [record.request_id for record in caplog.records[:-1]] == [*map(str, range(10)), "failed"]
    assert caplog.records[-1].skipped == 990 and len(caplog.records[-1].request_id) == 32

import json
import logging
import os
import sys

from sdtriton.gateway.log.output import logging_to_stderr

FIELDS = {"fields": {"route": "/a\n\x1b[2Jforged", "prompt": "a circle", "version": None}}


def test_text_keeps_a_callers_text_on_one_line_and_prompts_show_only_if_asked_for(capfd):
    for log_format, with_prompts in (("text", False), ("auto", True)):
        with logging_to_stderr(log_format, with_prompts, verbose=False):
            logging.getLogger("sdtriton.requests").info("request", extra=FIELDS)
            logging.getLogger("sdtriton.requests").debug("request", extra=FIELDS)
    text, as_json = capfd.readouterr().err.splitlines()
    assert text.endswith(r"request route='/a\n\x1b[2Jforged'")
    assert json.loads(as_json).keys() == {"timestamp", "level", "event", "route", "prompt"}


def test_a_log_that_nobody_reads_holds_nothing_up_and_says_what_it_dropped(monkeypatch):
    monkeypatch.setattr("sdtriton.gateway.log.output._MAX_WAITING_LINES", 10)
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as writer:
        monkeypatch.setattr(sys, "stderr", writer)
        with logging_to_stderr("json", False, False):
            for _ in range(100):
                logging.getLogger("sdtriton").info("x" * 10_000)
            for line in reader:
                if "dropped_lines" in line:
                    break
                logging.getLogger("sdtriton").info("later")
    assert json.loads(line)["dropped_lines"] > 0

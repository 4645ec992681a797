import os
import signal
import time

import pytest

from prostate_mil.errors import InputError, StudyError
from prostate_mil.utils.parallel import format_failure_reason, run_jobs


def test_run_jobs_isolates_job_that_kills_its_worker():
    def run_job(job):
        if job in (2, 7):
            os.kill(os.getpid(), signal.SIGKILL)
        return job

    outcomes = run_jobs(run_job, range(10), lambda job: -job, workers=2)
    assert sorted(outcomes) == [-7, -2, 0, 1, 3, 4, 5, 6, 8, 9]


def test_run_jobs_ends_job_after_timeout():
    def run_job(job):
        time.sleep(60 if job == 1 else 0)
        return job

    outcomes = run_jobs(run_job, [0, 1, 2], lambda job: -job, workers=1, timeout_seconds=1)
    assert sorted(outcomes) == [-1, 0, 2]


def test_format_failure_reason_returns_one_line():
    assert format_failure_reason(StudyError("a\n b")) == "a b"
    assert format_failure_reason(KeyError("x")) == "unexpected KeyError: 'x'"
    with pytest.raises(InputError):
        format_failure_reason(InputError("of the whole run"))

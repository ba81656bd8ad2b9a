"""A Prefect 3 flow that runs one conversion. A refusal fails at once; a failure is retried, and resumes.

It calls the command line, so dist-convert need not be installed in Prefect's own environment.
Run it once with `python convert_model.py JOB_AS_JSON`.
"""

import json
import os
import subprocess
import sys

from prefect import flow, task

COMMAND = os.environ.get("DIST_CONVERT_COMMAND", "dist-convert")
RETRY_SECONDS = int(os.environ.get("DIST_CONVERT_RETRY_SECONDS", "60"))
REFUSED = 2


class Refused(Exception):
    pass


def is_worth_retrying(task, task_run, state):
    return not isinstance(state.result(raise_on_failure=False), Refused)


@task(retries=3, retry_delay_seconds=RETRY_SECONDS, retry_condition_fn=is_worth_retrying)
def convert(job: dict, address: str | None) -> dict:
    command = [COMMAND, *(["submit", "--address", address] if address else ["convert"]), "--json"]
    finished = subprocess.run(command, env={**os.environ, "DIST_CONVERT_JOB": json.dumps(job)}, stdout=subprocess.PIPE)
    last = json.loads([b"{}", *finished.stdout.splitlines()][-1])
    if finished.returncode:
        raise (Refused if finished.returncode == REFUSED else RuntimeError)(last.get("message", finished.returncode))
    return last


@flow
def convert_model(job: dict, address: str | None = None) -> dict:
    """`job` has the keys of a job file; keep secrets in the environment. `address` is a Ray dashboard."""
    return convert(job, address)


if __name__ == "__main__":
    print(convert_model(json.loads(sys.argv[1])))

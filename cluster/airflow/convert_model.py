"""An Airflow 3 DAG that runs one conversion. A refusal fails at once; a failure is retried, and resumes.

It calls the command line, so dist-convert need not be installed in Airflow's own environment.
"""

import json
import os
import subprocess
from datetime import timedelta

from airflow.sdk import Param, dag, task
from airflow.sdk.exceptions import AirflowFailException

COMMAND = os.environ.get("DIST_CONVERT_COMMAND", "dist-convert")
RETRY_SECONDS = int(os.environ.get("DIST_CONVERT_RETRY_SECONDS", "60"))
REFUSED = 2


@dag(
    schedule=None,
    max_active_runs=1,
    params={
        "job": Param(type="object", description="The keys of a job file. Keep secrets in the environment."),
        "address": Param(None, type=["null", "string"], description="A Ray dashboard; empty to convert here."),
    },
)
def convert_model():
    @task(retries=3, retry_delay=timedelta(seconds=RETRY_SECONDS))
    def convert(params=None):
        action = ["submit", "--address", params["address"]] if params["address"] else ["convert"]
        environment = {**os.environ, "DIST_CONVERT_JOB": json.dumps(params["job"])}
        last = {}
        with subprocess.Popen([COMMAND, *action, "--json"], env=environment, stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                print(line, end="")
                last = json.loads(line)
        if run.returncode:
            error = AirflowFailException if run.returncode == REFUSED else RuntimeError
            raise error(last.get("message", f"dist-convert ended with {run.returncode}"))
        return last

    convert()


convert_model()

"""Against a real Ray head on loopback."""

import json

import pytest
from ray.job_submission import JobSubmissionClient

from tests.support import processes
from tests.support.isolation import SECRET_KEY
from tests.support.processes import finish, result_of, run, started
from tests.support.servers import wait_until
from tests.support.synthetic import model_digests


@pytest.fixture(scope="module")
def address():
    with processes.ray_cluster(2, dashboard=True) as cluster:
        yield cluster.dashboard


def test_success_ships_the_package_and_keeps_secrets_out_of_the_entry_point(address, minio, tiny):
    output, options = minio.new_url(), {**minio.options, "key": "testkey", "secret": SECRET_KEY}
    result = result_of(
        run("submit", tiny, output, "-q", "int8", "--address", address, "--json", output_options=options)
    )
    assert (result["output"], result["executor"]) == (output, "ray") and "model.bin" in minio.names(output)
    [job] = JobSubmissionClient(address).list_jobs()
    assert SECRET_KEY not in job.entrypoint + JobSubmissionClient(address).get_job_logs(job.submission_id)
    assert job.runtime_env["py_modules"]


def test_refusal(address, tiny, out):
    finished = run("submit", tiny, out, "--to", "mlc", "-q", "int8", "--address", address)
    assert finished.returncode == 2 and "mlc has no quantization 'int8'" in finished.stderr
    assert "relative path" in run("submit", tiny, "out", "--address", address).stderr


def test_stop_is_no_success_and_a_resubmission_resumes(address, minio, proxy, medium, medium_digests, out):
    job = {
        "source": minio.upload(medium),
        "output": str(out),
        "to": "safetensors",
        "source_options": proxy.options,
        "part_size": 1 << 20,
    }
    proxy.bytes_per_second, client = 3e6, JobSubmissionClient(address)
    with started("submit", "--address", address, **job) as process:
        wait_until(lambda: any('"receipts":[[' in path.read_text() for path in out.rglob("journal-*")))
        client.stop_job(next(job.submission_id for job in client.list_jobs() if job.status == "RUNNING"))
        stopped = finish(process)
    assert stopped.returncode == 1 and "STOPPED" in stopped.stderr
    assert not (out / "config.json").exists()

    proxy.bytes_per_second = None
    job_id = json.loads(run("submit", "--address", address, "--detach", "--json", **job).stdout)["job_id"]
    assert result_of(run("submit", "--address", address, "--attach", job_id, "--json"))["bytes_reused"] > 0
    assert model_digests(out) == medium_digests

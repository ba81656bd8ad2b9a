"""Real Ray: a private one, and clusters of several nodes."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import psutil
import pytest

import dist_convert
from dist_convert import convert
from tests.support import models, processes
from tests.support.processes import busy_actors, finish, result_of, started
from tests.support.servers import wait_until
from tests.support.synthetic import model_digests

INT8 = {"quantization": "int8", "part_size": 4096}


@pytest.fixture(scope="module")
def cluster():
    with processes.ray_cluster(1, 1) as running:
        yield running


@pytest.fixture
def slow_job(minio, proxy, medium):
    """A conversion that lasts some seconds, in many shards."""
    proxy.bytes_per_second = 8e6
    return {"source": minio.upload(medium), "to": "safetensors", "source_options": proxy.options, "part_size": 1 << 20}


def test_private_ray_keeps_to_loopback_and_leaves_nothing(slow_job, medium_digests, out, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")  # The product must set it itself.
    with started("convert", output=str(out), ray="local", workers=2, **slow_job) as process:
        family, addresses = psutil.Process(process.pid).children(recursive=True), set()
        for member in [psutil.Process(process.pid), *family]:
            with contextlib.suppress(psutil.NoSuchProcess):
                addresses |= {end.ip for link in member.net_connections() for end in (link.laddr, link.raddr) if end}
        head = next(member for member in family if member.name() == "gcs_server")
        assert Path(head.environ()["HOME"], "ray_bootstrap_config.yaml").read_text() == "{}"
        assert head.environ()["HOME"] != os.environ["HOME"]
        assert result_of(finish(process))["executor"] == "ray"
    assert addresses and addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert model_digests(out) == medium_digests
    wait_until(lambda: not any(member.is_running() and member.status() != "zombie" for member in family), 10)


def test_bytes_equal_stock_with_any_number_of_actors(tiny, tmp_path):
    stock = models.stock_convert(tiny, tmp_path / "stock", "int8")
    with processes.ray_cluster(4, 3) as large:
        for workers, stages in ((1, 1), (2, 2), (7, 1)):
            result = convert(
                tiny, tmp_path / str(workers), ray=large.address, workers=workers, pipeline_stages=stages, **INT8
            )
            assert (result.executor, result.workers) == ("ray", workers)
            models.assert_same_files(result.output, stock)
        assert dist_convert.verify(result.output, ray=large.address).files


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_actor_is_replaced(cluster, slow_job, medium_digests, out, how):
    wait_until(lambda: not busy_actors())
    with started("convert", output=str(out), ray=cluster.address, stall_timeout=5, **slow_job) as process:
        victim = wait_until(busy_actors)[0]
        victim.send_signal(how)
        finished = finish(process)
    with contextlib.suppress(psutil.NoSuchProcess):
        victim.kill()
    assert result_of(finished)["workers"] == 2 and "redoing a task" in finished.stderr
    assert model_digests(out) == medium_digests


def test_attempts_are_bounded(cluster, slow_job, proxy, out):
    with started("convert", output=str(out), ray=cluster.address, stall_timeout=1, workers=1, **slow_job) as process:
        proxy.fault = lambda method, _: 503 if method == "GET" else None
        finished = finish(process)
    assert finished.returncode == 1 and "error: an actor made no progress" in finished.stderr


def test_lost_node_is_survived_and_a_new_one_is_used(slow_job, medium_digests, out):
    with processes.ray_cluster(1) as own, started("convert", output=str(out), ray=own.address, **slow_job) as process:
        own.remove_node(next(iter(own.worker_nodes)), allow_graceful=False)
        own.add_node(num_cpus=2)
        wait_until(lambda: len(busy_actors()) == 2)
        result_of(finish(process))
    assert model_digests(out) == medium_digests


def test_output_that_only_the_driver_sees_goes_through_it(cluster, tiny, tmp_path):
    result = convert(tiny, "memory://driver-only", ray=cluster.address, **INT8)
    assert result.bytes_stitched > 0.9 * result.bytes_written
    assert dist_convert.verify("memory://driver-only").files


def test_source_that_only_the_driver_sees_is_refused(cluster, tiny, out):
    fsspec.filesystem("memory").put(f"{tiny}/", "/hidden", recursive=True)
    with pytest.raises(dist_convert.Refusal, match="cannot read memory://hidden"):
        convert("memory://hidden", out, ray=cluster.address, to="safetensors")
    assert not list(out.iterdir())


def test_other_version_is_refused(cluster, tiny, tmp_path, out):
    package = shutil.copytree(Path(dist_convert.__file__).parent, tmp_path / "newer" / "dist_convert")
    (package / "novelty.py").write_text("NEW = True\n")
    script = f"import sys; sys.path.insert(0, {str(package.parent)!r}); from dist_convert.cli.main import run; run()"
    arguments = processes.command("convert", tiny, out, to="safetensors", ray=cluster.address)[3:]
    with subprocess.Popen(
        [sys.executable, "-P", "-c", script, *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        assert "another version" in process.stderr.read()
    assert process.returncode == 2


def test_address_comes_from_the_environment_and_the_token_is_checked(cluster, tiny, out):
    arguments = ("convert", tiny, out, "--to", "safetensors", "--json")
    denied = processes.run(*arguments, env={"RAY_ADDRESS": cluster.address, "RAY_AUTH_TOKEN": "0" * 32})
    assert denied.returncode == 2 and "RAY_AUTH_TOKEN" in denied.stderr
    assert result_of(processes.run(*arguments, env={"RAY_ADDRESS": cluster.address}))["executor"] == "ray"

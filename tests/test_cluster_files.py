"""What can be checked of the launchers' files without their clusters. `scripts/check-launchers` does more."""

import json
from pathlib import Path

import jsonschema
import ray
import yaml

from dist_convert import Job

CLUSTER = Path(__file__).parents[1] / "cluster"


def test_rayjob_holds_a_valid_job_for_the_pinned_ray():
    spec = yaml.safe_load((CLUSTER / "kuberay" / "rayjob.yaml").read_text())["spec"]
    job = Job.of(json.loads(yaml.safe_load(spec["runtimeEnvYAML"])["env_vars"]["DIST_CONVERT_JOB"]))
    [group] = spec["rayClusterSpec"]["workerGroupSpecs"]
    assert job.workers == group["replicas"] * int(group["rayStartParams"]["num-cpus"])
    assert spec["rayClusterSpec"]["rayVersion"] == ray.__version__


def test_launcher_file_fits_the_schema_of_ray():
    schema = json.loads((Path(ray.__file__).parent / "autoscaler" / "ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((CLUSTER / "launcher" / "aws.yaml").read_text()), schema)

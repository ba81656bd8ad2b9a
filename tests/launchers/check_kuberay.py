"""The RayJob against KubeRay's own schema. KUBERAY_CRD may name a local copy of it."""

import os
from pathlib import Path

import fsspec
import jsonschema
import yaml

CRD = "https://raw.githubusercontent.com/ray-project/kuberay/master/ray-operator/config/crd/bases/ray.io_rayjobs.yaml"


def closed(schema):
    """Kubernetes drops unknown fields in silence; here they are errors."""
    if not isinstance(schema, dict):
        return schema
    strict = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return {**strict, **{key: closed(value) for key, value in schema.items()}}


def test_rayjob_fits_the_schema():
    with fsspec.open(os.environ.get("KUBERAY_CRD", CRD)) as file:
        [version] = (version for version in yaml.safe_load(file)["spec"]["versions"] if version["name"] == "v1")
    manifest = yaml.safe_load((Path(__file__).parents[2] / "cluster" / "kuberay" / "rayjob.yaml").read_text())
    jsonschema.validate(manifest, closed(version["schema"]["openAPIV3Schema"]))

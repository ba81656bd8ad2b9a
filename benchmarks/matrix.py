"""The whole matrix: dist-convert, its peer and `cp` + `sync`, side by side as whole processes."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.measure import download, measure, parser_for, prepare, print_header, print_row, remove
from dist_convert.formats.ctranslate2.build import KINDS
from dist_convert.formats.mlc.parameters import MODES
from dist_convert.kernels.presets import PRESETS
from tests.support import processes, servers, synthetic
from tests.support.synthetic import llama

PEERS = [sys.executable, "-m", "benchmarks.peers"]
HUB = {
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "135M": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "t5": "google/flan-t5-small",
    "whisper": "openai/whisper-tiny",
}
_MOE = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 256, "head_dim": 128}
_SMALL = llama(2048, 8192, 12, 16, 8, 32000)
RANDOM = {
    "moe": {"config": {**llama(1024, 2048, 16, 8, 4, 32000), **_MOE}},  # 6,000 small tensors.
    "embedding": {"config": {**llama(2048, 4096, 2, 16, 8, 500_000), "tie_word_embeddings": True}},
    "fp16": {"config": _SMALL, "dtype": "F16"},
    "fp32": {"config": _SMALL, "dtype": "F32"},
    "fp8": {"config": {**_SMALL, "quantization_config": synthetic.DEEPSEEK_V3["quantization_config"]}},
    "8B": {"config": synthetic.LLAMA_8B, "file_bytes": 20 * 10**9},  # One file of 16 GB.
}
CT, W8A8 = {"to": "compressed-tensors"}, {"to": "compressed-tensors", "quantization": "W8A8"}


@dataclass
class Case:
    model: str
    job: dict
    way: str = ""
    """Empty for the command line on threads, or: python, ray, s3, first run."""
    has_peer: bool = True
    name: str = field(init=False)

    def __post_init__(self):
        transforms = [key for key in ("rotate", "adapter") if key in self.job]
        words = [self.model, self.job.get("to", "ctranslate2"), self.job.get("quantization"), *transforms, self.way]
        self.name = " ".join(filter(None, words))


CASES = [
    *(Case("1.7B", {"quantization": kind}) for kind in KINDS),
    *(Case("1.7B", {**CT, "quantization": name}) for name in PRESETS),
    *(Case("1.7B", {"to": "mlc", "quantization": mode}, has_peer=False) for mode in MODES),
    *(Case("1.7B", {"to": "safetensors", "quantization": name}) for name in ("bfloat16", "float16", "float32")),
    Case("1.7B", {**W8A8, "rotate": True}),
    Case("1.7B", {**W8A8, "adapter": None}),
    *(Case("1.7B", {"quantization": "int8"}, way, False) for way in ("python", "ray", "s3", "first run")),
    *(Case("1.7B", {**W8A8, "rotate": True}, way, False) for way in ("python", "ray", "s3", "first run")),
    *(Case(model, {"quantization": "int8"}) for model in ("135M", "135M.bin", "gpt2", "t5", "whisper", "8B")),
    *(Case(model, {**CT, "quantization": "W4A16"}, has_peer=False) for model in RANDOM),
    *(Case(model, {"to": "mlc", "quantization": "q4f16_1"}, has_peer=False) for model in ("moe", "embedding")),
]


def source_of(work, model):
    folder = work / "models" / model
    if model in HUB:
        return download(work, HUB[model])
    if not folder.exists() and model in RANDOM:
        synthetic.write_model(folder, **RANDOM[model])
    elif not folder.exists():
        maker, base = ("make_bin", "135M") if model.endswith(".bin") else ("make_adapter", "1.7B")
        subprocess.run([*PEERS, maker, source_of(work, base), folder], check=True)
    return folder


def peer_command(job, source, output):
    quantization = job["quantization"]
    if "to" not in job:
        flags = [] if quantization == "none" else ["--quantization", quantization]
        return [
            Path(sys.executable).with_name("ct2-transformers-converter"),
            "--model",
            source,
            "--output_dir",
            output,
            *flags,
        ]
    name = (
        "cast"
        if job["to"] == "safetensors"
        else "rotate"
        if "rotate" in job
        else "merge"
        if "adapter" in job
        else "quantize"
    )
    return [*PEERS, name, source, output, quantization, *filter(None, [job.get("adapter")])]


def run_ours(case, job, source, output, work):
    if case.way == "python":
        script = "import json, sys, dist_convert as d; print(json.dumps(vars(d.convert(**json.loads(sys.argv[1])))))"
        return measure(
            [sys.executable, "-c", script, json.dumps({**job, "source": str(source), "output": str(output)})]
        )
    if case.way == "s3":
        with servers.run_minio(output) as store:
            url = store.new_url()
            store.fs.put([str(path) for path in source.iterdir() if path.is_file()], f"{url}/")
            remove(work / "nothing")
            options = {"source_options": store.options, "output_options": store.options}
            return measure(processes.command("convert", url, store.new_url(), "--json", **job, **options))
    command = processes.command("convert", source, output, "--json", *(["--ray", "local"] * (case.way == "ray")), **job)
    return measure(command, {"NUMBA_CACHE_DIR": str(output / ".kernels")} if case.way == "first run" else None)


def warm_kernels(case, work):
    """The same job on a tiny model of the same type, so that only the first-run cases pay for compiling."""
    settings = RANDOM.get(case.model, {"config": {}, "dtype": "BF16" if case.model[0] == "1" else "F32"})
    config = {**settings["config"], **llama(128, 256, 1, 4, 2, 256)}
    source = synthetic.write_model(work / "tiny", config, settings.get("dtype", "BF16"))
    job = {key: value for key, value in case.job.items() if key != "adapter"}
    subprocess.run(
        processes.command("convert", source, work / "output", "--force", **job), check=True, capture_output=True
    )


def compare(case, work, repeats, with_peer):
    source, output = source_of(work, case.model), work / "output"
    job = {**case.job, **({"adapter": str(source_of(work, "adapter"))} if "adapter" in case.job else {})}
    weights = [path for path in source.iterdir() if path.suffix in (".safetensors", ".bin")]

    def fresh(run):
        remove(output)
        return run()

    warm_kernels(case, work)
    # The copy goes first, which also leaves the source in the page cache for the others, where it fits.
    copy = fresh(lambda: measure(["sh", "-c", 'mkdir "$0" && cp "$@" "$0" && sync', output, *weights]))
    runs = [fresh(lambda: run_ours(case, job, source, output, work)) for _ in range(repeats)]
    ours = min(runs, key=lambda run: run.seconds)
    peer = fresh(lambda: measure(peer_command(job, source, output))) if with_peer and case.has_peer else None
    remove(output)
    return {
        "case": case.name,
        "seconds": ours.seconds,
        "data_seconds": ours.result["data_seconds"],
        "mib": max(run.peak for run in runs) >> 20,
        "actor_mib": ours.actor_peak >> 20,
        "copy_seconds": copy.seconds,
        "peer_seconds": peer and peer.seconds,
        "peer_mib": peer and peer.peak >> 20,
    }


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run, by name")
    parser.add_argument("--peers", default="", metavar="REGEX", help="the cases whose peer runs too (default: all)")
    parser.add_argument("--repeats", type=int, default=1, help="our best run counts")
    given = parser.parse_args()
    prepare(given.work)
    print_header(
        "Case", "Time", "Over the copy", "Data phase over the copy", "Peer over us", "Memory", "Peer's memory over ours"
    )
    for case in (case for case in CASES if re.search(given.only, case.name)):
        row = compare(case, given.work, given.repeats, re.search(given.peers, case.name))
        with open(given.work / "matrix.jsonl", "a") as log:
            print(json.dumps(row), file=log)
        print_row(
            case.name,
            f"{row['seconds']:.1f} s",
            *(f"{row[key] / row['copy_seconds']:.2f}x" for key in ("seconds", "data_seconds")),
            f"{row['peer_seconds'] / row['seconds']:.1f}x" if row["peer_seconds"] else "",
            f"{row['mib']} MiB" + (f" ({row['actor_mib']} an actor)" if row["actor_mib"] else ""),
            f"{row['peer_mib'] / row['mib']:.0f}x" if row["peer_mib"] else "",
        )


if __name__ == "__main__":
    main()
